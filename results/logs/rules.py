"""The log rules: each is a message that some program prints, and what follows from it.

Patterns see every digit as 0, so that lines which differ only in their figures are read once.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from ...protocols.vocabulary import Reason, Stage
from . import advice


class Weight(Enum):
    """How well a message explains a failure, the best first."""

    CAUSE = auto()  # explains the failures around it
    SYMPTOM = auto()  # decides when no cause is known
    DEATH = auto()  # something ended and the line does not say why
    EXCEPTION = auto()  # programs survive these, so only the last one counts
    ECHO = auto()  # passes on an error that another line names


@dataclass(frozen=True)
class LogRule:
    """A known message, and the kind of failure that it shows."""

    kind: Reason
    weight: Weight
    pattern: str
    advice: str = ""  # if empty, the usual advice for its kind
    stage: Stage | None = None  # if the message is printed in one stage only
    fatal: bool = True  # a run does not survive it
    ends_run: bool = False  # printed as the whole run ends; no later line undoes it
    by_scheduler: bool = False
    at_any_level: bool = False  # has a format of its own, or is logged as a mere warning
    overrules_gpu_memory: bool = False  # CUDA may report this as its own lack of memory
    exit_codes: tuple[int, ...] = ()  # counts only with one of these
    unless: str = ""  # a pattern that voids the match; it sees the line's true digits


_scheduler = partial(LogRule, ends_run=True, by_scheduler=True, at_any_level=True)
_hardware = partial(LogRule, Reason.HARDWARE, Weight.CAUSE, overrules_gpu_memory=True)
_host_memory = partial(LogRule, Reason.HOST_MEMORY, Weight.CAUSE)
_gpu = partial(LogRule, Reason.GPU_MEMORY, Weight.CAUSE)
_disk = partial(LogRule, Reason.DISK, Weight.CAUSE)
# A message that is only ever printed by a program that gives up.
_refusal = partial(LogRule, Reason.CONFIGURATION, Weight.CAUSE, stage=Stage.INITIALIZING)
# An exception that also appears in good runs, where something catches it.
_mistake = partial(LogRule, Reason.CONFIGURATION, Weight.EXCEPTION, fatal=False)
_death = partial(LogRule, Reason.UNKNOWN, Weight.DEATH, advice=advice.DIED)
_echo = partial(LogRule, Reason.UNKNOWN, Weight.ECHO)

_CANCELLED = r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED|TERMINATED)\b.{0,80}"
_DISK_FULL = "[Nn]o space left on device|[Dd]isk quota exceeded|Not enough disk space|StorageFull"

PINNED_MEMORY = _host_memory(
    r"NCCL WARN Failed to CUDA host alloc|cuda(?:HostAlloc|MallocHost|HostRegister).{0,80}memory",
    advice.PINNED_MEMORY,
    at_any_level=True,
    overrules_gpu_memory=True,
)
CUDA_CALL = _gpu(
    r"CUDA (?:(?:driver|runtime) )?[Ee]rror(?: \(\d\))? ?: out of memory|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|Triton Error \[CUDA\]: out of memory"
    r"|(?:CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|(?:Cuda|CUDA) (?:failure|error).{0,120}(?:'out of memory|\(out of memory)"
    r"|Failed to CUDA c?alloc"
)

# The first rule that matches a line decides what it means.
RULES = (
    # The scheduler ended the run.
    _scheduler(
        Reason.HOST_MEMORY,
        Weight.CAUSE,
        r"Detected \d+ oom[-_]kill event|srun: error: \S+ tasks? \S+ Out Of Memory"
        r"|slurmstepd.{0,60}[Ee]xceeded (?:(?:job|step) )?(?:virtual )?memory limit",
    ),
    _scheduler(
        Reason.NODE_FAILURE,
        Weight.CAUSE,
        _CANCELLED + r"DUE TO NODE FAIL|srun: error: Node failure on",
    ),
    _scheduler(Reason.PREEMPTED, Weight.CAUSE, _CANCELLED + "DUE TO PREEMPTION"),
    _scheduler(
        Reason.TIMEOUT,
        Weight.SYMPTOM,
        _CANCELLED + r"DUE TO TIME LIMIT|Job has timed out\. Ran|this job is timed-out"
        r"|Job not requeued because: timed-out|salloc: Job \d+ has exceeded its time limit"
        r"|PBS: job killed: walltime|TERM_RUNLIMIT: job killed",
    ),
    _scheduler(
        Reason.PREEMPTED,
        Weight.SYMPTOM,
        _CANCELLED + r"DUE TO JOB REQUEUE|Caught signal \w+ on \S+ this job is preempted",
    ),
    _scheduler(Reason.UNKNOWN, Weight.DEATH, _CANCELLED, advice.CANCELLED),
    # A GPU is faulty.
    _hardware(
        r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|GPU is lost"
        r"|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|NVMLError_(?:GpuIsLost|ResetRequired)"
        r"|Unable to determine the device handle for GPU|GPU requires reset"
        r"|over nvlink or a hardware error|system not yet initialized"
    ),
    _hardware(
        r"NVRM: .{0,120}fallen off the bus|GPU has fallen off the bus\.?$"
        r"|NCCL WARN Cuda failure.{0,8}'uncorrectable",
        at_any_level=True,
    ),
    _hardware(
        r"NVRM: Xid \(",
        fatal=False,
        at_any_level=True,
        # Other Xids (13, 31, 43, 45 ...) are a program's own faults, or were corrected.
        unless=r"Xid \([^)]*\): (?!(?:48|62|64|74|79|94|95|119|120|140)\b)",
    ),
    # Host memory ran out.
    PINNED_MEMORY,
    _host_memory(
        r"Workers \(tasks / actors\) killed due to memory pressure"
        r"|[Oo]ut of memory: Kill(?:ed)? process \d|oom-kill:constraint=|invoked oom-killer:"
        r"|Worker exit type: NODE_OUT_OF_MEMORY|which exceeds the memory usage threshold of",
        at_any_level=True,
        unless=r"\b0 Workers \(tasks",
    ),
    _host_memory(
        r"ray\.exceptions\.OutOfMemoryError|RayOutOfMemoryError|DefaultCPUAllocator: "
        r"|(?:Task was|worker\(s\) were) killed due to the node running low on memory"
        r"|Cannot allocate memory|std::bad_alloc(?!.*(?:CUDA|RMM))|_ArrayMemoryError|ArrowMemory"
        r"|ObjectStoreFullError|not enough memory: you tried to allocate"
    ),
    LogRule(Reason.HOST_MEMORY, Weight.EXCEPTION, r"^MemoryError\b", fatal=False),
    # GPU memory ran out.
    _gpu(
        r"No available memory for the cache blocks|larger than the available KV cache memory"
        r"|larger than the maximum number of tokens that can be stored in KV cache"
        r"|auto-fit max_model_len: not enough GPU memory|exceeds available Mamba cache blocks",
        advice.KV_CACHE_TOO_SMALL,
        Stage.INITIALIZING,
    ),
    _gpu(
        r"Free memory on device.{0,80}is less than|less than the engine's budget",
        advice.BUDGET_NOT_FREE,
        Stage.INITIALIZING,
    ),
    _gpu(r"(?:CUDA )?out of memory occurred when warming up", advice.WARM_UP, Stage.INITIALIZING),
    _gpu(r"Failed to load model - not enough GPU memory", advice.WEIGHTS, Stage.INITIALIZING),
    _gpu(
        r"(?:CUDA Error: )?out of memory at \S*cumem_allocator", advice.WAKE_UP, Stage.WEIGHT_SYNC
    ),
    _gpu(
        r"(?:CUDA|HIP) out of memory(?:[.:,!]| \(| while | during | on |$)"
        r"|^torch\.(?:cuda\.)?OutOfMemoryError|instance of 'c\d+::(?:CUDA)?OutOfMemoryError"
        r"|Allocation on device \d+ would exceed allowed memory|cupy\S+OutOfMemoryError"
    ),
    _gpu(
        r"NCCL WARN (?:Cuda failure.{0,8}'out of memory'|Failed to CUDA c?alloc)",
        fatal=False,
        at_any_level=True,
    ),
    CUDA_CALL,
    # A disk is full, or has failed.
    _disk(
        r"(?:Error while creating shared memory segment|failed to extend /dev/shm)"
        r"|ERROR: Unexpected bus error encountered in worker",
        advice.SHARED_MEMORY,
        fatal=False,
        at_any_level=True,
    ),
    _disk(
        r"(?:/dev/shm|</torch_).{0,120}No space left|No space left.{0,40}/dev/shm"
        r"|unable to (?:allocate shared memory|write to file </torch_)"
        r"|(?:insufficient|out of) shared memory(?! *, Required)|Unexpected bus error encountered",
        advice.SHARED_MEMORY,
    ),
    _disk(
        rf"^[\w.]*(?:Error|Exception)[\w()]*: .*(?:{_DISK_FULL})|OutOfDiskError"
        r"|PytorchStreamWriter failed writing|inline_container.{0,20}unexpected pos"
    ),
    LogRule(Reason.DISK, Weight.SYMPTOM, rf"^.*(?:{_DISK_FULL})", fatal=False),
    LogRule(
        Reason.DISK,
        Weight.EXCEPTION,
        r"Input/output error|Stale file handle|Read-only file system|File too large"
        r"|Cannot send after transport endpoint shutdown",
        advice.FILE_SYSTEM,
        fatal=False,
    ),
    # A program refused to start.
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
    _mistake(
        r"python[\d.]*: (?:No module named|can't open file|Error while finding module spec)"
        r"|error: execve\(\): .{0,300}(?:No such file|Permission denied)",
        advice.ENVIRONMENT,
        Stage.INITIALIZING,
        at_any_level=True,
    ),
    _mistake(
        r": command not found$|: error while loading shared libraries: "
        r"|(?:sh|env|\d|exec): \S+ (?:No such file or directory|Permission denied|not found)$",
        advice.ENVIRONMENT,
        Stage.INITIALIZING,
        at_any_level=True,
        exit_codes=(126, 127),
    ),
    # The run is set up wrongly.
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
    # Processes crashed, or lost each other.
    LogRule(
        Reason.UNKNOWN,
        Weight.CAUSE,
        r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
        r"|CUDA error: (?:unspecified launch failure|misaligned address)",
        advice.KERNEL,
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.SYMPTOM,
        r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
        r"|Dist(?:Network|Store)Error|nccl(?:Remote|System|Internal)Error"
        r"|NCCL (?:error.{0,160}(?:remote process exited|unhandled system)|communicator was abort)"
        r"|gloo.{0,120}(?:Connection (?:closed|reset|refused)|Timed out|[Rr]ead error)"
        r"|Gloo connectFullMesh failed|client socket has (?:timed out|failed to connect)"
        r"|server socket has failed to listen|EADDRINUSE|store->get\(.{0,80}got error"
        r"|Timed out initializing process group|failed to pass monitoredBarrier",
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.EXCEPTION,
        r"Address already in use|Failed to connect to GCS|^ConnectionRefusedError|Socket Timeout"
        r"|Connection (?:reset|closed) by peer|Timed out waiting for .{0,40}(?:GCS|raylet)",
        fatal=False,
    ),
    LogRule(
        Reason.NODE_FAILURE,
        Weight.SYMPTOM,
        r"NodeDiedError|has been marked dead because the detector has missed too many heartbeats",
        at_any_level=True,
    ),
    _death(
        r"The actor died unexpectedly|WorkerCrashedError|A worker died or was killed while"
        r"|Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)"
        r"|(?:Worker|Engine core) proc \S+ died unexpectedly|Segmentation fault"
    ),
    _death(
        r"^Killed$|line \d+: +\d+ Killed|srun: error: \S+ tasks? \S+ Killed",
        fatal=False,
        at_any_level=True,
    ),
    _echo(
        r"Error executing job with overrides|Engine core initialization failed"
        r"|terminate called after throwing|ChildFailedError",
        ends_run=True,
    ),
    _echo(
        r"Engine(?:Dead|Generate)Error|EngineCore (?:failed to start|encountered a fatal error)"
        r"|error raised in its creation task|WorkerProc (?:failed to start|initialization failed)"
        r"|Fatal Python error: |NCCL error in: "
    ),
    _echo(
        r"RayTaskError|ProcessRaisedException|CalledProcessError|^ncclUnhandledCudaError"
        r"|FailedJobError|InstantiationException|srun: error: \S+ tasks? \S+ Exited with",
        fatal=False,
    ),
    LogRule(Reason.COMMUNICATION, Weight.SYMPTOM, r"^torch\S+DistBackendError"),
)

OTHER_EXCEPTION = LogRule(Reason.UNKNOWN, Weight.EXCEPTION, "", fatal=False)
# Tried on another exception, when a library's own check of its settings raised it.
REFUSED_SETTING = _mistake(r"\b(?:Assertion|Value|NotImplemented)Error\b", advice.REFUSED_SETTING)

# A line without one of these is never parsed. Every rule's lines must hold one, in any case.
CUES = (
    *(b"error", b"exception", b"traceback", b'", line ', b"ray::", b"fatal", b"interrupt"),
    *(b" memory", b"oom-kill", b"pin_memory", b"nccl ", b"nvrm", b"fallen off", b"gpu is lost"),
    *(b"watchdog", b"timed", b"time limit", b"preempted", b"cancelled", b"killed", b"died"),
    *(b"could not ", b" input '", b"missing equal", b"primary config", b"ambiguous value"),
    *(b"not found", b"no such file", b"no module", b"denied", b"no space", b"quota", b"terminate"),
    *(b"duplicate gpu", b"segmentation", b"marked dead", b"device handle", b"failed to cuda"),
    *(b"_alloc_failed", b"[prompt]", b"[response]", b"[ground_truth]", b"[score]"),
)
STEP_CUES = (b"step:", b"'loss':", b"final validation")
