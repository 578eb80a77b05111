"""A small engine with the calls of vLLM's that the plug-in wraps, under vLLM's names for them.

As a script it loads the plug-ins on its path, and serves the requests that its argument lists.
Token t's logits are `logits_after(t)`, and a grammar allows only even tokens.
"""

import json
import sys
import time
from importlib.metadata import entry_points
from types import ModuleType
from types import SimpleNamespace as Fields

import torch

VOCABULARY = 96
OFF = dict.fromkeys(("seed", "logit_bias", "logprobs", "stop", "ignore_eos")) | {
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids")),
    **dict.fromkeys(("temperature", "top_k", "min_p", "min_tokens"), 0),
    **{"frequency_penalty": 0, "presence_penalty": 0, "top_p": 1, "repetition_penalty": 1},
}
NO_GRAMMAR = dict.fromkeys(("regex", "json", "json_object", "choice", "grammar", "structural_tag"))


def logits_after(token):
    return 3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(token))


def expected_output(prompt, count, is_constrained=False):
    tokens = [prompt[-1]]
    for _ in range(count):
        logits = logits_after(tokens[-1])
        tokens.append(2 * int(logits[::2].argmax()) if is_constrained else int(logits.argmax()))
    return tokens[1:]


def make_config(rank=0):
    model = Fields(
        served_model_name="mock",
        architecture="Mock",
        dtype=torch.float32,
        max_model_len=512,
        get_vocab_size=lambda: VOCABULARY,
        try_get_generation_config=dict,
    )
    return Fields(
        model_config=model,
        parallel_config=Fields(data_parallel_index=rank),
        scheduler_config=Fields(max_num_seqs=4),
        speculative_config=None,
        structured_outputs_config=Fields(reasoning_parser=""),
    )


def make_classes():
    """Anew each time, since the plug-in changes them."""

    class Grammar:
        def fill_bitmask(self):
            pass

    class Manager:
        def grammar_init(self, request):
            request.structured_output_request = Fields(grammar=self._create_grammar(request))

        def _create_grammar(self, request):
            return Grammar()

        def accept_tokens(self, request, tokens):
            return True

    class Scheduler:
        def __init__(self, config):
            self.vllm_config, self.structured_output_manager = config, Manager()
            self.requests, self.kv_cache_manager = {}, Fields(usage=0.25)

        def add_request(self, request):
            self.requests[request.request_id] = request

        def schedule(self):
            counts = {
                name: 1 if one.output else len(one.prompt_token_ids)
                for name, one in self.requests.items()
            }
            return Fields(
                num_scheduled_tokens=counts,
                total_num_scheduled_tokens=sum(counts.values()),
                scheduled_new_reqs=[],
                scheduled_spec_decode_tokens={},
                lasts=[(one.prompt_token_ids + one.output)[-1] for one in self.requests.values()],
            )

        def get_grammar_bitmask(self, scheduler_output):
            names = [name for name, one in self.requests.items() if one.structured_output_request]
            for name in names:
                self.requests[name].structured_output_request.grammar.fill_bitmask()
            return Fields(structured_output_request_ids=names) if names else None

        def update_from_output(self, scheduler_output, model_runner_output):
            outputs = []
            for name, tokens in zip(list(self.requests), model_runner_output, strict=True):
                (request := self.requests[name]).output.extend(tokens)
                outputs.append(Fields(request_id=name, new_token_ids=tokens))
                if len(request.output) == request.sampling_params.max_tokens:
                    self._free_request(request)
            return {0: Fields(outputs=outputs)}

        def _free_request(self, request):
            del self.requests[request.request_id]

        def _preempt_request(self, request):
            pass

        def get_request_counts(self):
            return len(self.requests), 0

    class Sampler:
        def __call__(self, logits, input_batch):
            # As vLLM's does, it changes the logits in place.
            return Fields(sampled_token_ids=logits.div_(0.5).argmax(-1, keepdim=True))

    class Masker:
        def apply_grammar_bitmask(self, logits, rows):
            for row in rows:
                logits[row, 1::2].fill_(-torch.inf)

    class Runner:
        def __init__(self, config, device):
            self.vllm_config, self.device = config, torch.device(device)
            self.speculator = self.rejection_sampler = None

        def load_model(self):
            self.sampler, self.structured_outputs_worker = Sampler(), Masker()
            self._table = torch.stack(list(map(logits_after, range(VOCABULARY)))).to(self.device)

        def execute_model(self, scheduler_output):
            self._batch = Fields(req_ids=list(scheduler_output.num_scheduled_tokens))
            self._logits = torch.stack([self._table[token] for token in scheduler_output.lasts])

        def sample_tokens(self, grammar_output):
            return self.sample(grammar_output).sampled_token_ids

        def sample(self, grammar_output):
            if grammar_output:
                names = grammar_output.structured_output_request_ids
                rows = list(map(self._batch.req_ids.index, names))
                self.structured_outputs_worker.apply_grammar_bitmask(self._logits, rows)
            return self.sampler(self._logits, self._batch)

    class WorkerWrapperBase:
        def init_device(self, config, device):
            self.worker = Fields(model_runner=Runner(config, device))

    return Fields(**locals())


def modules(classes, tensor_parallel_rank=0):
    contents = {
        "vllm": {"__version__": "9.9"},
        "vllm.v1.core.sched.scheduler": {"Scheduler": classes.Scheduler},
        "vllm.v1.worker.worker_base": {"WorkerWrapperBase": classes.WorkerWrapperBase},
        "vllm.distributed.parallel_state": {
            "get_tp_group": lambda: Fields(rank_in_group=tensor_parallel_rank),
            "get_pp_group": lambda: Fields(is_last_rank=True),
        },
    }
    made = {name: ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
    return made


class MockEngine:
    def __init__(self, classes, device="cpu", rank=0):
        (wrapper := classes.WorkerWrapperBase()).init_device(config := make_config(rank), device)
        self.runner, self._count = wrapper.worker.model_runner, 0
        self.runner.load_model()
        self.scheduler = classes.Scheduler(config)

    def add(self, prompt, count, is_constrained=False, grammar=None, **settings):
        self._count += 1
        asked = NO_GRAMMAR | (grammar or {"regex": ".*"})
        grammar = Fields(**asked, _backend="xgrammar") if is_constrained else None
        request = Fields(
            request_id=f"request-{self._count}",
            prompt_token_ids=prompt,
            arrival_time=time.time(),
            **dict.fromkeys(("mm_features", "lora_request", "cache_salt")),
            sampling_params=Fields(**OFF | settings, max_tokens=count, structured_outputs=grammar),
            structured_output_request=None,
            status=Fields(name="FINISHED_LENGTH_CAPPED"),
            output=[],
        )
        if is_constrained:
            self.scheduler.structured_output_manager.grammar_init(request)
        self.scheduler.add_request(request)
        return request

    def launch(self):
        batch = self.scheduler.schedule()
        self.runner.execute_model(batch)
        return batch, self.runner.sample_tokens(self.scheduler.get_grammar_bitmask(batch))

    def step(self):
        batch, tokens = self.launch()
        self.scheduler.update_from_output(batch, tokens.tolist())

    def finish(self):
        while self.scheduler.requests:
            self.step()


def main(plan):
    sys.modules.update(modules(classes := make_classes()))
    for plug_in in entry_points(group="vllm.general_plugins"):
        plug_in.load()()
    engine = MockEngine(classes)
    print("Starting vLLM server on http://0.0.0.0:1", "Application startup complete.", sep="\n")
    for request in plan["requests"]:
        engine.add(*request)
    engine.finish()
    print("served")
    time.sleep(plan.get("stays", 0))
    sys.exit(plan.get("status", 0))


def command(**plan):
    return [sys.executable, __file__, json.dumps(plan)]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
