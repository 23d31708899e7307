"""Greedy decoding with weights, KV cache and CUDA graph in pausable regions."""

import warnings

import torch

from tms_integrations.cli._demo._model import Model
from tms_integrations.saver import TorchMemorySaver

_NEW_TOKENS = 16


class Generator:
    def __init__(self, saver: TorchMemorySaver, model: Model, device: torch.device) -> None:
        self._model = model
        self._token = torch.zeros(1, dtype=torch.long, device=device)
        self._position = torch.zeros(1, dtype=torch.long, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

        with saver.region(tag="weights", enable_cpu_backup=True, device=device):
            for tensor in self._weights():
                tensor.data = tensor.data.to(device, copy=True)
        with saver.region(tag="kv_cache", device=device):
            model.allocate_cache(device)
        if device.type == "cuda":
            self._capture(saver)

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._weights() + self._model.cache()]

    def generate(self) -> list[int]:
        self._clear_cache()
        tokens = list(self._model.prompt)
        for position, token in enumerate(tokens[:-1]):
            self._feed(token, position)
        for _ in range(_NEW_TOKENS):
            tokens.append(self._feed(tokens[-1], len(tokens) - 1))
            if tokens[-1] == self._model.stop_token:
                break
        return tokens[len(self._model.prompt) :]

    def _weights(self) -> list[torch.Tensor]:
        return [*self._model.module.parameters(), *self._model.module.buffers()]

    def _clear_cache(self) -> None:
        for tensor in self._model.cache():
            tensor.zero_()

    def _step(self) -> torch.Tensor:
        return self._model.logits(self._token, self._position).argmax()

    def _feed(self, token: int, position: int) -> int:
        self._token.fill_(token)
        self._position.fill_(position)
        if self.graph is None:
            return int(self._step())
        self.graph.replay()
        return int(self._captured_choice)

    def _capture(self, saver: TorchMemorySaver) -> None:
        self._clear_cache()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step()  # libraries set themselves up at first use, which cannot be captured
            capturable = not self._step_waits_for_gpu()
        torch.cuda.synchronize()
        if capturable:
            self.graph = torch.cuda.CUDAGraph()
            with saver.cuda_graph(self.graph, stream=stream):
                self._captured_choice = self._step()

    def _step_waits_for_gpu(self) -> bool:
        """Find out whether the step reads a result on the host, as some expert routers do."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls this mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._step()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
        return False
