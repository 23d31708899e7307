"""`sgl.Engine` and `vllm.LLM` on a real GPU, from scripts that never import this package."""

import pytest

from tests.engines import launch

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.sglang
def test_sglang_engine(run_python, model, tmp_path):
    script = f"""
        import sglang

        def main(engine):
            def generate():
                greedy = {{"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}}
                return engine.generate(input_ids=[5, 6, 7], sampling_params=greedy)["output_ids"]

            def weights():
                state = engine.get_server_info()["internal_states"][0]
                return state["memory_saver"]["tags"]["weights"]

            tokens = generate()
            engine.release_memory_occupation()
            assert weights()["state"] == "paused" and weights()["disk_bytes"] > 0, weights()
            for tag in ("weights", "cuda_graph", "kv_cache"):
                engine.resume_memory_occupation([tag])
            assert generate() == tokens
            print("finished", flush=True)

        if __name__ == "__main__":
            engine = sglang.Engine(model_path={model!r}, **{launch.SGLANG_ARGS!r})
            try:
                main(engine)
            finally:
                engine.shutdown()
    """
    env = launch.sglang_environment(tmp_path) | {"TMS_BACKUP": "disk"}
    assert "finished" in run_python(script, env, timeout=800, fresh=True).stdout


@pytest.mark.vllm
def test_vllm_in_the_trainers_process_keeps_kv_while_dropping_weights(run_python, model):
    script = f"""
        import torch
        from vllm import LLM, SamplingParams

        llm = LLM({model!r}, **{launch.VLLM_ARGS!r})
        prompt = {{"prompt_token_ids": list(range(100, 200))}}
        greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)

        def generate():
            (result,) = llm.generate(prompt, greedy, use_tqdm=False)
            return list(result.outputs[0].token_ids), result.num_cached_tokens

        def tags():
            return llm.collective_rpc("memory_saver_stats")[0]["tags"]

        assert llm.collective_rpc("allocator_module")[0].startswith("tms_integrations")
        generate()
        tokens, cached = generate()
        assert cached > 0

        llm.collective_rpc("sleep_keeping_kv_cache")
        assert tags()["kv_cache"]["host_bytes"] > 0 and tags()["kv_cache"]["device_bytes"] == 0
        assert tags()["weights"]["host_bytes"] < tags()["weights"]["size_bytes"] / 4
        llm.collective_rpc("wake_allocator")
        llm.collective_rpc("reload_weights", kwargs={{"weights_path": {model!r}}})
        assert generate() == (tokens, cached)

        llm.sleep(1)
        llm.llm_engine.engine_core.shutdown()
        print("finished")
    """
    env = launch.vllm_environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TMS_PREPARE": "1"}
    result = run_python(script, env, timeout=800, fresh=True)
    assert "finished" in result.stdout
    output = result.stdout + result.stderr
    assert "tms_integrations/" not in output and "Exception ignored" not in output
