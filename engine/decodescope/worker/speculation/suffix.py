"""Drafts by copying what followed the longest earlier match of the text's end."""


class SuffixAutomaton:
    """Takes constant time a token on average, however long the text or the match."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # Each state's moves, suffix link and longest string's length, and where that first ended.
        self._moves: list[dict[int, int]] = [{}]
        self._links, self._lengths, self._ends = [-1], [0], [0]
        self._last = 0

    @property
    def match_length(self) -> int:
        return self._lengths[self._links[self._last]] if self.tokens else 0

    def continuation(self, count: int) -> list[int]:
        """A match near the end runs on into its own copy, as a repeating text does."""
        start = self._ends[self._links[self._last]]
        period = self.tokens[start : start + count]
        return [period[at % len(period)] for at in range(count)]

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._add(token)

    def _add(self, token: int) -> None:
        moves, links, lengths = self._moves, self._links, self._lengths
        self.tokens.append(token)
        state, new = self._last, self._new_state({}, 0, len(self.tokens), len(self.tokens))
        self._last = new
        while state >= 0 and token not in moves[state]:
            moves[state][token], state = new, links[state]
        if state < 0:
            return
        old = links[new] = moves[state][token]
        if lengths[old] > lengths[state] + 1:
            clone = self._new_state(
                dict(moves[old]), links[old], lengths[state] + 1, self._ends[old]
            )
            links[old] = links[new] = clone
            while state >= 0 and moves[state].get(token) == old:
                moves[state][token], state = clone, links[state]

    def _new_state(self, moves: dict[int, int], link: int, length: int, end: int) -> int:
        self._moves.append(moves)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._moves) - 1
