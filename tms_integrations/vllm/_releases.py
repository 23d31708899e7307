"""How the supported releases of vLLM differ, for the plugin and for the client."""

from tms_integrations._engines.plugin.support import Release, release_of

OLDEST = (0, 24)
NEWEST = (0, 35)
_FIRST_TAGGED = (0, 2)  # A build from a checkout without tags calls itself 0.1 or 0.0.


class Features:
    """What one release does."""

    def __init__(self, release: Release) -> None:
        self.supported = release >= OLDEST
        self.tells_allocator_of_shutdown = release >= (0, 25)
        self.exposes_draft_model = release >= (0, 26)
        self.reports_cache_reset = release >= (0, 26)
        self.labels_weights = release >= (0, 27)
        self.keeps_bias_in_reload = release >= (0, 27)
        self.sizes_cache_by_free_memory = release >= (0, 27)  # and not by what torch has reserved
        self.loads_weights_through_lora_layers = release >= (0, 28)
        self.takes_handles_by_rank = release >= (0, 29)
        self.takes_handles_by_replica = release >= (0, 31)
        self.releases_cache_alone = release >= (0, 31)  # and can then still put weights to sleep
        self.reports_wake = release >= (0, 32)
        self.wakes_runtime_with_any_tag = release >= (0, 32)
        self.has_retryable_errors = release >= (0, 32)
        self.ends_requests_with_errors = release >= (0, 33)  # which any front end understands
        self.labels_completions = release >= (0, 33)
        self.discards_by_parameter = release >= (0, 34)  # and not the whole tag
        self.reloads_layers_from_zeros = release >= (0, 34)
        self.resolves_share_of_gpu_late = release >= (0, 34)
        self.loads_adapter_from_tensors = release >= (0, 35)  # and not only from files
        self.has_forward_probe = release >= (0, 35)
        self.registers_cache_again = release >= (0, 35)  # with a KV connector, after a wake
        self.demands_whole_direct_reload = release >= (0, 35)

    @classmethod
    def of(cls, version: str | None) -> "Features":
        """A version that does not tell its release counts as the newest."""
        release = release_of(version)
        return cls(release if release and release >= _FIRST_TAGGED else NEWEST)


def routes(release: Release) -> list[str]:
    """The routes that the client may call."""
    features = Features(release)
    return [
        *("/version", "/server_info", "/get_world_size", "/collective_rpc", "/v1/completions"),
        *("/is_sleeping", "/pause", "/sleep", "/wake_up"),
        *("/reset_encoder_cache", "/reset_prefix_cache", "/init_weight_transfer_engine"),
        *("/start_weight_update", "/update_weights", "/finish_weight_update"),
        *["/update_weight_version"] * features.labels_weights,
        *["/release_kv_cache_memory"] * features.releases_cache_alone,
    ]
