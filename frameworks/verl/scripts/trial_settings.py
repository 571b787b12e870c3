"""The keys and variables, of every release, that a trial overrules in a user's script."""

from ..keys import ACTOR, CRITIC, REF, ROLLOUT, VLLM_SEED

# A trial turns off the user's checkpoints, dumps and trackers, and whatever lets a step skip work.
# Each is changed only where the script's config has it on, so keys of all releases are here.
TURNED_OFF: dict[str, object] = {
    **dict.fromkeys(
        (
            *("trainer.resume_from_path", "trainer.default_hdfs_dir", "trainer.rollout_data_dir"),
            *("trainer.validation_data_dir", "trainer.checkpoint_callback_class"),
            *(f"{ROLLOUT}.trace.backend", "global_profiler.steps", "trainer.profile_steps"),
            *("global_profiler.finish_hook_cmd", "ray_kwargs.timeline_json_file"),
            "ray_init.timeline_json_file",
        )
    ),
    **dict.fromkeys(
        (
            *("trainer.val_only", "trainer.del_local_ckpt_after_load", f"{ROLLOUT}.skip_rollout"),
            *(f"{ROLLOUT}.skip.enable", f"{ROLLOUT}.prometheus.enable", "skip.rollout.enable"),
            *("skip.rollout_tq.enable", "skip.async_rollout.enable"),
            *("trainer.remove_previous_ckpt_in_save", f"{ACTOR}.profile.use_profile"),
            f"{REF}.profile.use_profile",
        ),
        False,
    ),
    "trainer.critic_warmup": 0,
    "rollout.test_freq": -1,  # of the fully asynchronous recipe
}
# Each is set only where the config has it, since a section with a class refuses other keys.
_ENGINE_SECTIONS = ("fsdp_config", "fsdp", "model.fsdp_config", "megatron", "veomni", "torchtitan")
SEED_KEYS = (
    *(f"{role}.{engine}.seed" for role in (ACTOR, REF, CRITIC) for engine in _ENGINE_SECTIONS),
    *(f"{ACTOR}.data_loader_seed", f"{CRITIC}.data_loader_seed", VLLM_SEED),
)
FIXED_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # each worker would `uv run`, which installs
    "SWANLAB_MODE": "disabled",  # for code that starts this tracker without verl's logger
}
# These choose another Ray, change its runtime environment, or dump verl's batches.
UNSET_VARIABLES = ("RAY_ADDRESS", "RAY_RUNTIME_ENV_HOOK", "VERL_ENABLE_TRACKER")
