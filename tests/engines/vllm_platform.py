"""vLLM's CUDA platform as the fake driver can serve it. See `vllm_without_kernels`."""

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

from tests.idle.gpus import FAKE_GPUS


class Platform(NonNvmlCudaPlatform):
    """It answers without CUDA what the API server asks, so that the server can fork."""

    dist_backend = "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "fake"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 16 << 30

    @classmethod
    def get_device_uuid(cls, device_id=0):
        return f"GPU-{FAKE_GPUS[cls.device_id_to_physical_device_id(device_id)]}"

    @classmethod
    def device_count(cls):
        return 2

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def use_custom_op_collectives(cls):
        return False

    @classmethod
    def get_device_communicator_cls(cls):
        return "unittest.mock.Mock"

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
