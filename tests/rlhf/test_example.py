"""The example learns through the engine, with a Hugging Face model standing in for one."""

import pytest
import torch

from tests.rlhf.doubles import SGLang

transformers = pytest.importorskip("transformers")


class SamplingEngine(SGLang):
    def __init__(self, path):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        super().__init__(self.model.state_dict())

    @torch.no_grad()
    def complete(self, prompts, count, **sampling):
        self.model.load_state_dict(self.weights)
        results = []
        for prompt in dict.fromkeys(map(tuple, prompts)):
            tokens = torch.tensor([prompt] * prompts.count(list(prompt)))
            cache, steps = None, []
            for _ in range(count):
                output = self.model(tokens, past_key_values=cache, use_cache=True)
                cache, logprobs = output.past_key_values, output.logits[:, -1].log_softmax(-1)
                tokens = logprobs.exp().multinomial(1)
                steps.append((tokens, logprobs.gather(1, tokens)))
            columns = (torch.cat(column, 1).tolist() for column in zip(*steps, strict=True))
            results += zip(*columns, strict=True)
        return results


def test_the_reward_rises_and_the_engine_follows(run_python, tmp_path):
    run_python(
        f"""
        import pytest, torch, transformers
        from examples import colocated_rl as example
        from tests.rlhf import conftest, doubles, test_example
        from tms_integrations import torch_memory_saver as saver

        conftest.keep_buckets_on_the_cpu(pytest.MonkeyPatch())
        example.SAMPLES, example.NEW_TOKENS = 16, 4
        example.RANDOM_SHAPE.update(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
        torch.set_num_threads(1)
        path = example.write_random_model({str(tmp_path)!r})
        engine = test_example.SamplingEngine(path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        trainer = example.load_trainer(path, "cpu", 1e-3)
        steps = list(example.train(doubles.Server(engine).url, *trainer, tokenizer, 10))
        rewards, gaps = zip(*steps)
        assert rewards[-1] > 2 * rewards[0], rewards
        assert max(gaps) < 0.03, gaps
        assert saver.stats()["trainer"].state == "paused" and not engine.broken
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
