"""The plugin, loaded by verl itself through the entry point."""

import importlib.util

import pytest

needs_verl = pytest.mark.skipif(
    not importlib.util.find_spec("verl"), reason="verl is not installed"
)
ENGINE = "verl.workers.engine.fsdp.transformer_impl"


@needs_verl
def test_the_real_engine_trains_saves_loads_and_exports_as_without_offloading(
    run_python, computing
):
    code = f"""
        from tests.offload import ranks
        from tests.trainers import verl_engine

        if __name__ == "__main__":
            ranks.run(verl_engine.check, "{computing}")
    """
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if computing == "cpu" else {}
    result = run_python(
        code, {"TMS_OFFLOAD": "1", "HF_HUB_OFFLINE": "1", **hidden}, timeout=300, fresh=True
    )
    assert result.stdout.count("same as without") == 2


def test_without_the_variable_the_plugin_changes_and_imports_nothing(run_python):
    code = """
        import sys
        finders = list(sys.meta_path)
        import tms_integrations.trainers.verl
        assert sys.meta_path == finders and not {"torch", "trl", "verl"} & sys.modules.keys()
    """
    run_python(code, {"TMS_OFFLOAD": None}, fresh=True)


def test_a_misspelt_value_is_reported_although_verl_hides_the_error(run_python):
    code = """
        import contextlib
        with contextlib.suppress(Exception):
            import tms_integrations.trainers.verl
    """
    assert (
        "TMS_OFFLOAD='ture' is not valid"
        in run_python(code, {"TMS_OFFLOAD": "ture"}, fresh=True).stderr
    )


def test_an_engine_that_lacks_a_target_is_refused_by_name(run_python, tmp_path):
    folder = tmp_path.joinpath(*ENGINE.split(".")[:-1])
    folder.mkdir(parents=True)
    (tmp_path / "verl/__init__.py").write_text("import tms_integrations.trainers.verl")
    (folder / "transformer_impl.py").write_text("class FSDPEngine:\n    def to(self): ...")
    result = run_python(f"import {ENGINE}", {"TMS_OFFLOAD": "1"}, check=False, fresh=True)
    assert result.returncode and "lacks save_checkpoint, load_checkpoint" in result.stderr
