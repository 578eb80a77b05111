"""A request's matcher, moved ahead along its drafts and back again."""

from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary


class Cursor:
    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, can_roll_back: bool) -> None:
        self.matcher = matcher
        self._vocabulary = vocabulary
        self._can_roll_back = can_roll_back
        self.begin([])

    def begin(self, drafts: list[int]) -> None:
        """The matcher stands at the end of the output, which these drafts would follow."""
        self._drafts, self._depth = drafts, 0
        self._legal: list[bool] = []
        self._origin = self.matcher.fork() if drafts and not self._can_roll_back else None

    def reach(self, depth: int) -> bool:
        """Move to after so many drafts. False if the grammar refuses one, or ends at one."""
        if depth < self._depth:
            self._roll_back(depth)
        while self._depth < depth:
            draft = self._drafts[self._depth]
            if not self.takes_draft(self._depth) or draft in self._vocabulary.eos_ids:
                return False
            self.matcher.advance(draft)
            self._depth += 1
        return True

    def takes_draft(self, depth: int) -> bool:
        """The depth must be one that can be reached."""
        if depth == len(self._legal):
            self.reach(depth)
            self._legal += self.allows([self._drafts[depth]])
        return self._legal[depth]

    def allows(self, tokens: list[int]) -> list[bool]:
        """What the mask would say of these tokens."""
        eos_ids, pieces = self._vocabulary.eos_ids, self._vocabulary.text_pieces
        asked = [
            token
            for token in tokens
            if token >= 0
            and (pieces[token] or (token not in eos_ids and self.matcher.takes_special(token)))
        ]
        answers = self.matcher.allows(asked)
        allowed = {token for token, answer in zip(asked, answers, strict=True) if answer}
        if set(tokens) & set(eos_ids) and self.matcher.is_complete():
            allowed.update(eos_ids)
        return [token in allowed for token in tokens]

    def _roll_back(self, depth: int) -> None:
        if self._origin:
            # `reach` takes the drafts again from the start.
            self.matcher, self._depth = self._origin.fork(), 0
        else:
            self.matcher.rollback(self._depth - depth)
            self._depth = depth


def can_roll_back(matcher: Matcher) -> bool:
    try:
        matcher.rollback(0)
    except NotImplementedError:
        return False
    return True


class FreeCursor(Cursor):
    """For a request with no grammar, in a batch where others have one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(_AnyText(), vocabulary, can_roll_back=True)

    def allows(self, tokens: list[int]) -> list[bool]:
        return [token >= 0 for token in tokens]


class _AnyText(Matcher):
    def fill_mask(self, mask: Mask) -> None:
        mask.fill(-1)

    def allows(self, tokens: list[int]) -> list[bool]:
        return [True] * len(tokens)

    def advance(self, token: int) -> None:
        pass

    def is_complete(self) -> bool:
        return True

    def fork(self) -> Matcher:
        return self

    def rollback(self, count: int) -> None:
        pass
