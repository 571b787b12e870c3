"""The command of a verl run: the published settings, with what its columns change."""

from collections.abc import Mapping
from functools import lru_cache

from ....frameworks.verl import keys, launched
from ....frameworks.verl.keys import COLUMN_KEYS, RAY_INIT, RAY_VARIABLES, STACK_KEYS, USE_V1
from ....frameworks.verl.overrides import spell
from ....frameworks.verl.releases import Release, uses_legacy_trainer, verl_release
from ....protocols.configuration import Configuration, complete
from ....protocols.planning.plan import Plan
from ....slurm.site import Site
from ...data.workload_files import CODE_WORKLOADS, SAFE_REWARDS
from ...environment import trainer_python, wrap
from ...trainer import Invocation, RunContext
from . import cpu
from .base import JOIN_RAY, VerlBase, ray_resources, shared_binds
from .variables import run_variables, variables_for_workers

MAIN_MODULE = "verl.trainer.main_ppo"
_ALWAYS_SET = [
    (key, name) for name in COLUMN_KEYS if name not in keys.LATER_KEYS for key in COLUMN_KEYS[name]
]


@lru_cache(maxsize=1024, typed=True)  # a large plan repeats most overrides thousands of times
def _override(key: str, value: object) -> str:
    return f"{key}={spell(value)}"


class VerlCommand(VerlBase):
    """Builds the command. `VerlTrainer` adds the checks."""

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan, site)
        self._model_folders = {name: model.folder for name, model in self.models.items()}
        self._settings: dict[str, list[str]] = {}  # each configuration's overrides, by its id

    def invocation(self, run: RunContext) -> Invocation:
        return self.python_invocation(run, ["-m", MAIN_MODULE, *self.overrides(run)])

    def peer_invocation(self, run: RunContext) -> Invocation:
        return self.python_invocation(run, JOIN_RAY)

    def python_invocation(self, run: RunContext, arguments: list[str]) -> Invocation:
        """Python with these arguments, seeing the files and variables that the run would."""
        variables = run_variables(run, self.site)
        if self.on_cpu:
            variables |= cpu.variables(run.configuration, run.node.count)
            if not run.configuration.lora_rank or self.given.flag(STACK_KEYS["merge_adapters"]):
                variables["RLVRAM_SYNCS_ALL_WEIGHTS"] = "1"
        return wrap(
            self.site,
            [trainer_python(self.site), *arguments],
            cwd=run.scratch,  # Hydra writes there, and no folder of the user's shadows a package
            variables=variables,
            binds=[run.evidence, *shared_binds(run), *self.input_binds],
            unset=self.framework.unset_variables,
        )

    def overrides(self, run: RunContext) -> list[str]:
        """The run's Hydra overrides; the protocol's own come last."""
        row = complete(run.configuration)
        release = verl_release(run.versions.get("verl", row.verl_version))
        if row.configuration_id not in self._settings:
            self._settings[row.configuration_id] = self._spelled(self._configuration_settings(row))
        bucket = {}
        if release.needs_bucket_for_largest_weight:
            folder = self._model_folders[str(row.model_id)]
            bucket = launched.bucket_settings(row, self.given, folder)
        return [
            *self._settings[row.configuration_id],
            *self._spelled(bucket),
            *self._spelled(self._release_settings(row, release, run.seed)),
            *(f"{key}={run.seed}" for key in (*keys.SEEDS, release.rollout_seed_key)),
            f"trainer.default_local_dir={spell(str(run.work))}",
            f"+{RAY_INIT}._temp_dir={spell(str(run.scratch))}",
            *(
                f"+{RAY_VARIABLES}.{name}={spell(value)}"
                for name, value in variables_for_workers(run).items()
            ),
            *self.plan.protocol.verl_overrides,
        ]

    def _release_settings(
        self, row: Configuration, release: Release, seed: int
    ) -> dict[str, object]:
        settings = launched.release_settings(row, release)
        if row.algorithm == "ppo":
            settings["critic.model.path"] = self._model_folders[str(row.model_id)]
            settings["critic.data_loader_seed"] = seed
            settings[f"{release.critic_fsdp_section}.seed"] = seed
            settings |= cpu.CRITIC_SETTINGS if self.on_cpu else {}
        return settings

    def _spelled(self, settings: Mapping[str, object]) -> list[str]:
        """Spell the settings as overrides, leaving out those that the protocol replaces."""
        if self.given.keys:
            settings = {k: v for k, v in settings.items() if k.lstrip("+") not in self.given.keys}
        return list(map(_override, settings, settings.values()))

    def _configuration_settings(self, row: Configuration) -> dict[str, object]:
        nodes = self.plan.protocol.allocation_nodes
        columns = vars(row) | {"model_id": self._model_folders[str(row.model_id)]}
        files = self.workloads[row.workload_id]
        settings = {key: columns[name] for key, name in _ALWAYS_SET if columns[name] is not None}
        settings |= launched.column_settings(row) | launched.node_settings(row.gpu_count, nodes)
        settings |= {"data.train_files": files.train.path, "data.val_files": files.test.path}
        if files.own_reward:
            settings["reward.custom_reward_function.path"] = files.own_reward.path
        elif not files.built_in or row.workload_id in CODE_WORKLOADS:
            settings["reward.custom_reward_function.path"] = SAFE_REWARDS
            if files.built_in:
                settings["reward.custom_reward_function.name"] = "score_code"
        resources = ray_resources(self.plan.protocol, row)
        settings |= {
            "trainer.project_name": self.plan.name,
            "trainer.experiment_name": row.configuration_id,
            f"{RAY_INIT}.num_cpus": resources["num_cpus"],
            f"+{RAY_INIT}.address": "local",
            f"+{RAY_INIT}.include_dashboard": False,
            f"+{RAY_INIT}.object_store_memory": resources["object_store_memory"],
        }
        settings |= launched.safe_settings(row)
        settings |= cpu.settings(row, nodes) if self.on_cpu else {}
        return {**keys.FIXED_OVERRIDES, **settings, "trainer.logger": ("console", "file")}

    def modules(self, versions: Mapping[str, str]) -> dict[str, str]:
        """The modules that runs import beside the required ones, with how to install each."""
        modules, release = {}, verl_release(versions.get("verl"))
        is_legacy = all(map(uses_legacy_trainer, self.plan.configurations.values()))
        if release.has_v1_trainer and USE_V1 not in self.given.keys and not is_legacy:
            modules["transfer_queue"] = "install verl[vllm], which brings TransferQueue."
        own_attention = any("attn_implementation" in each.argument for each in self.given.entries)
        unpads = release.needs_flash_attn_to_unpad and self.given.flag(
            STACK_KEYS["remove_padding"], True
        )
        # verl loads a critic with flash-attn, whatever its configuration says.
        has_critic = any(row.algorithm == "ppo" for row in self.plan.configurations.values())
        if not self.on_cpu and (unpads or has_critic or not own_attention):
            modules["flash_attn"] = "install flash-attn, verl's default attention."
        return modules
