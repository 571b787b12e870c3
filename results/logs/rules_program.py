"""What is printed when a run is set up wrongly, or its processes crash or lose each other."""

from . import advice
from .rule import LogRule, Weight


def _refusal(pattern: str, text: str, at_any_level: bool = False) -> LogRule:
    """A message that is only ever printed by a program that gives up."""
    return LogRule(
        "configuration", Weight.CAUSE, pattern, text, "initializing", at_any_level=at_any_level
    )


def _mistake(pattern: str, text: str) -> LogRule:
    """An exception that also appears in good runs, where something catches it."""
    return LogRule("configuration", Weight.EXCEPTION, pattern, text, fatal=False)


_REFUSALS = (
    _refusal(r"rlvram: configuration error: ", advice.AS_IT_SAYS, at_any_level=True),
    _refusal(
        r"Could not (?:override '|(?:append to|delete from) config\.)|Error parsing override '"
        r"|hydra\.errors\.(?:ConfigComposition|MissingConfig|OverrideParse)"
        r"|Ambiguous value for argument '"
        r"|(?:mismatched|extraneous) input '.{0,200}' expecting|no viable alternative at input '"
        r"|LexerNoViableAltException|Error merging override |missing EQUAL at '"
        r"|Cannot find primary config '|In '[\w/.]+': Could not (?:find|load) '",
        advice.OVERRIDE,
    ),
    _refusal(r"Expandable segments are not compatible with memory pool", advice.EXPANDABLE),
    _refusal(r"Please don't set ROCR_VISIBLE_DEVICES", advice.ROCR),
    _refusal(r"AF_UNIX path length cannot exceed", advice.SOCKET_PATH),
    _refusal(
        r"srun: error: .{0,120}(?:CPU binding outside of job step|Unable to satisfy cpu bind)"
        r"|srun: fatal: .{0,160}(?:mutually exclusive|set by two different environment variables)",
        advice.NESTED_SRUN,
        at_any_level=True,
    ),
    _refusal(
        r"(?:sbatch|srun|salloc): error: .{0,80}(?:[Ii]nvalid (?:partition|account|qos|generic res"
        r"|feature|wckey|job array)|node configuration is not available|violates accounting/QOS"
        r"|time limit is invalid|More processors requested than permitted"
        r"|Memory specification can not be satisfied)",
        advice.REQUEST,
        at_any_level=True,
    ),
    _refusal(
        r"FATAL: +(?:.{0,40}could not open image|container creation failed: "
        r".{0,300}(?:doesn't exist|Permission denied)"
        r"|.{0,200}(?:executable file not found|image format not recognized))",
        advice.CONTAINER,
        at_any_level=True,
    ),
    _refusal(r"Duplicate GPU detected ?: rank", advice.GPU_ACCESS),
    # A job script goes on after such a line, unless it was its last command.
    LogRule(
        "configuration",
        Weight.EXCEPTION,
        r"python[\d.]*: (?:No module named|can't open file|Error while finding module spec)"
        r"|error: execve\(\): .{0,300}(?:No such file|Permission denied)",
        advice.ENVIRONMENT,
        "initializing",
        fatal=False,
        at_any_level=True,
    ),
    LogRule(
        "configuration",
        Weight.EXCEPTION,
        r": command not found$|: error while loading shared libraries: "
        r"|(?:sh|env|\d|exec): \S+ (?:No such file or directory|Permission denied|not found)$",
        advice.ENVIRONMENT,
        "initializing",
        fatal=False,
        at_any_level=True,
        exit_codes=(126, 127),
    ),
)

_MISTAKES = (
    _mistake(
        r"^(?:ModuleNotFound|Import)Error: (?!sys\.meta_path is None|.*failed to map segment)"
        r"|PackageNotFoundError|^OSError: \S+\.so\S* "
        r"(?:cannot open shared object|undefined symbol)|^RuntimeError: Failed to import \w"
        r"|no kernel image is available|NVIDIA driver on your system is too old"
        r"|CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain"
        r"|Torch not compiled with CUDA|FlashAttention only supports|Bfloat\d+ is only supported",
        advice.ENVIRONMENT,
    ),
    _mistake(
        r"No CUDA GPUs are available|Found no NVIDIA driver|CUDA error: invalid device ordinal"
        r"|Total available GPUs \S+ is less than",
        advice.GPU_ACCESS,
    ),
    _mistake(
        r"omegaconf\.errors\.|Key '\w+' is not in struct|Missing mandatory value: "
        r"|Config\.__init__\(\) got an unexpected keyword|Error locating target '",
        advice.OVERRIDE,
    ),
    _mistake(
        r"(?:RepositoryNotFound|RevisionNotFound|GatedRepo|LocalEntryNotFound|HFValidation)Error"
        r"|OfflineModeIsEnabled|is not a local folder and is not a valid model identifier"
        r"|trying to access a gated repo|couldn't find (?:them|it) in the cached files"
        r"|does not appear to have a file named|Incorrect path_or_model_id|Repo id must "
        r"|Can't load (?:the configuration of|tokenizer for)|Unrecognized model in "
        r"|Transformers does not recognize this architecture|trust_remote_code=True"
        r"|Model architectures .{0,120} are not supported|Error no file named ",
        advice.MODEL,
    ),
    _mistake(
        r"FileNotFoundError: .{0,400}\.(?:parquet|jsonl|csv)\b|Train dataloader is empty"
        r"|Reward function file .{0,300} not found|Custom module file not found"
        r"|Validation dataloader is empty|DatasetNotFoundError|Reward function is not implemented"
        r"|Parquet magic bytes not found|num_samples should be a positive integer"
        r"|Prompt length \d+ is longer than|sequence_length=\d+ is larger than max_length",
        advice.DATA,
    ),
    _mistake(
        r"^(?:Assertion|Value)Error: .{0,200}(?:batch_size|micro_bsz|world_size|attention heads)"
        r".{0,120}(?:divisible|must be >=|should be larger)|only support equal chunk"
        r"|Please set at least one of '|You have set both '",
        advice.BATCH,
    ),
    _mistake(
        r"User-specified max_model_len \(\d+\) is greater|max_num_batched_tokens \(\d+\) "
        r"(?:is smaller|must be)|is longer than the maximum model length"
        r"|max_num_batched_tokens is smaller than max_model_len|greater than max_lora_rank"
        r"|validation errors? for \w+Config\b|GPU memory utilization must be less"
        r"|Target modules? .{0,200} not found in the base model",
        advice.ENGINE_SETTING,
    ),
)

_OTHERS = (
    LogRule(
        "unknown",
        Weight.CAUSE,
        r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
        r"|CUDA error: (?:unspecified launch failure|misaligned address)",
        advice.KERNEL,
    ),
    LogRule(
        "communication",
        Weight.SYMPTOM,
        r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
        r"|Dist(?:Network|Store)Error|nccl(?:Remote|System|Internal)Error"
        r"|NCCL (?:error.{0,160}(?:remote process exited|unhandled system)|communicator was abort)"
        r"|gloo.{0,120}(?:Connection (?:closed|reset|refused)|Timed out|[Rr]ead error)"
        r"|Gloo connectFullMesh failed|client socket has (?:timed out|failed to connect)"
        r"|server socket has failed to listen|EADDRINUSE|store->get\(.{0,80}got error"
        r"|Timed out initializing process group|failed to pass monitoredBarrier",
        advice.COMMUNICATION,
    ),
    LogRule(
        "communication",
        Weight.EXCEPTION,
        r"Address already in use|Failed to connect to GCS|^ConnectionRefusedError|Socket Timeout"
        r"|Connection (?:reset|closed) by peer|Timed out waiting for .{0,40}(?:GCS|raylet)",
        advice.COMMUNICATION,
        fatal=False,
    ),
    LogRule(
        "node_failure",
        Weight.SYMPTOM,
        r"NodeDiedError|has been marked dead because the detector has missed too many heartbeats",
        advice.NODE_FAILURE,
        at_any_level=True,
    ),
    LogRule(
        "unknown",
        Weight.DEATH,
        r"The actor died unexpectedly|WorkerCrashedError|A worker died or was killed while"
        r"|Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)"
        r"|(?:Worker|Engine core) proc \S+ died unexpectedly|Segmentation fault",
        advice.DIED,
    ),
    LogRule(
        "unknown",
        Weight.DEATH,
        r"^Killed$|line \d+: +\d+ Killed|srun: error: \S+ tasks? \S+ Killed",
        advice.DIED,
        fatal=False,
        at_any_level=True,
    ),
    LogRule(
        "unknown",
        Weight.ECHO,
        r"Error executing job with overrides|Engine core initialization failed"
        r"|terminate called after throwing|ChildFailedError",
        ends_run=True,
    ),
    LogRule(
        "unknown",
        Weight.ECHO,
        r"Engine(?:Dead|Generate)Error|EngineCore (?:failed to start|encountered a fatal error)"
        r"|error raised in its creation task|WorkerProc (?:failed to start|initialization failed)"
        r"|Fatal Python error: |NCCL error in: ",
    ),
    LogRule(
        "unknown",
        Weight.ECHO,
        r"RayTaskError|ProcessRaisedException|CalledProcessError|^ncclUnhandledCudaError"
        r"|FailedJobError|InstantiationException|srun: error: \S+ tasks? \S+ Exited with",
        fatal=False,
    ),
    LogRule("communication", Weight.SYMPTOM, r"^torch\S+DistBackendError", advice.COMMUNICATION),
)

PROGRAM_RULES = (*_REFUSALS, *_MISTAKES, *_OTHERS)
OTHER_EXCEPTION = LogRule("unknown", Weight.EXCEPTION, "", fatal=False)
# Tried on another exception, when a library's own check of its settings raised it.
REFUSED_SETTING = _mistake(r"\b(?:Assertion|Value|NotImplemented)Error\b", advice.REFUSED_SETTING)
