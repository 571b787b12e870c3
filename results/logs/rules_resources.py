"""What is printed when the scheduler ends a run, a GPU breaks, or memory or disk runs out."""

from . import advice
from .rule import LogRule, Weight


def _scheduler(kind: str, weight: Weight, pattern: str, text: str) -> LogRule:
    return LogRule(kind, weight, pattern, text, ends_run=True, by_scheduler=True, at_any_level=True)


def _gpu(pattern: str, text: str, stage: str | None = None) -> LogRule:
    return LogRule("gpu_memory", Weight.CAUSE, pattern, text, stage)


_CANCELLED = r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED|TERMINATED)\b.{0,80}"

_SCHEDULER = (
    _scheduler(
        "host_memory",
        Weight.CAUSE,
        r"Detected \d+ oom[-_]kill event|srun: error: \S+ tasks? \S+ Out Of Memory"
        r"|slurmstepd.{0,60}[Ee]xceeded (?:(?:job|step) )?(?:virtual )?memory limit",
        advice.HOST_MEMORY,
    ),
    _scheduler(
        "node_failure",
        Weight.CAUSE,
        _CANCELLED + r"DUE TO NODE FAIL|srun: error: Node failure on",
        advice.NODE_FAILURE,
    ),
    _scheduler("preempted", Weight.CAUSE, _CANCELLED + "DUE TO PREEMPTION", advice.PREEMPTED),
    _scheduler(
        "timeout",
        Weight.SYMPTOM,
        _CANCELLED + r"DUE TO TIME LIMIT|Job has timed out\. Ran|this job is timed-out"
        r"|Job not requeued because: timed-out|salloc: Job \d+ has exceeded its time limit"
        r"|PBS: job killed: walltime|TERM_RUNLIMIT: job killed",
        advice.TIMEOUT,
    ),
    _scheduler(
        "preempted",
        Weight.SYMPTOM,
        _CANCELLED + r"DUE TO JOB REQUEUE|Caught signal \w+ on \S+ this job is preempted",
        advice.PREEMPTED,
    ),
    _scheduler("unknown", Weight.DEATH, _CANCELLED, advice.CANCELLED),
)

_HARDWARE = (
    LogRule(
        "hardware",
        Weight.CAUSE,
        r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|GPU is lost"
        r"|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|NVMLError_(?:GpuIsLost|ResetRequired)"
        r"|Unable to determine the device handle for GPU|GPU requires reset"
        r"|over nvlink or a hardware error|system not yet initialized",
        advice.HARDWARE,
        overrules_gpu_memory=True,
    ),
    LogRule(
        "hardware",
        Weight.CAUSE,
        r"NVRM: .{0,120}fallen off the bus|GPU has fallen off the bus\.?$"
        r"|NCCL WARN Cuda failure.{0,8}'uncorrectable",
        advice.HARDWARE,
        at_any_level=True,
        overrules_gpu_memory=True,
    ),
    LogRule(
        "hardware",
        Weight.CAUSE,
        r"NVRM: Xid \(",
        advice.HARDWARE,
        fatal=False,
        at_any_level=True,
        overrules_gpu_memory=True,
        # Other Xids (13, 31, 43, 45 ...) are a program's own faults, or were corrected.
        unless=r"Xid \([^)]*\): (?!(?:48|62|64|74|79|94|95|119|120|140)\b)",
    ),
)

PINNED_MEMORY = LogRule(
    "host_memory",
    Weight.CAUSE,
    r"NCCL WARN Failed to CUDA host alloc|cuda(?:HostAlloc|MallocHost|HostRegister).{0,80}memory",
    advice.PINNED_MEMORY,
    at_any_level=True,
    overrules_gpu_memory=True,
)

_HOST_MEMORY = (
    PINNED_MEMORY,
    LogRule(
        "host_memory",
        Weight.CAUSE,
        r"Workers \(tasks / actors\) killed due to memory pressure"
        r"|[Oo]ut of memory: Kill(?:ed)? process \d|oom-kill:constraint=|invoked oom-killer:"
        r"|Worker exit type: NODE_OUT_OF_MEMORY|which exceeds the memory usage threshold of",
        advice.HOST_MEMORY,
        at_any_level=True,
        unless=r"\b0 Workers \(tasks",
    ),
    LogRule(
        "host_memory",
        Weight.CAUSE,
        r"ray\.exceptions\.OutOfMemoryError|RayOutOfMemoryError|DefaultCPUAllocator: "
        r"|(?:Task was|worker\(s\) were) killed due to the node running low on memory"
        r"|Cannot allocate memory|std::bad_alloc(?!.*(?:CUDA|RMM))|_ArrayMemoryError|ArrowMemory"
        r"|ObjectStoreFullError|not enough memory: you tried to allocate",
        advice.HOST_MEMORY,
    ),
    LogRule("host_memory", Weight.EXCEPTION, r"^MemoryError\b", advice.HOST_MEMORY, fatal=False),
)

CUDA_CALL = _gpu(
    r"CUDA (?:(?:driver|runtime) )?[Ee]rror(?: \(\d\))? ?: out of memory|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|Triton Error \[CUDA\]: out of memory"
    r"|(?:CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|(?:Cuda|CUDA) (?:failure|error).{0,120}(?:'out of memory|\(out of memory)"
    r"|Failed to CUDA c?alloc",
    advice.BY_STAGE,
)

_GPU_MEMORY = (
    _gpu(
        r"No available memory for the cache blocks|larger than the available KV cache memory"
        r"|larger than the maximum number of tokens that can be stored in KV cache"
        r"|auto-fit max_model_len: not enough GPU memory|exceeds available Mamba cache blocks",
        advice.KV_CACHE_TOO_SMALL,
        "initializing",
    ),
    _gpu(
        r"Free memory on device.{0,80}is less than|less than the engine's budget",
        advice.BUDGET_NOT_FREE,
        "initializing",
    ),
    _gpu(r"(?:CUDA )?out of memory occurred when warming up", advice.WARM_UP, "initializing"),
    _gpu(r"Failed to load model - not enough GPU memory", advice.WEIGHTS, "initializing"),
    _gpu(
        r"(?:CUDA Error: )?out of memory at \S*cumem_allocator",
        advice.WAKE_UP,
        "weight_sync",
    ),
    _gpu(
        r"(?:CUDA|HIP) out of memory(?:[.:,!]| \(| while | during | on |$)"
        r"|^torch\.(?:cuda\.)?OutOfMemoryError|instance of 'c\d+::(?:CUDA)?OutOfMemoryError"
        r"|Allocation on device \d+ would exceed allowed memory|cupy\S+OutOfMemoryError",
        advice.BY_STAGE,
    ),
    LogRule(
        "gpu_memory",
        Weight.CAUSE,
        r"NCCL WARN (?:Cuda failure.{0,8}'out of memory'|Failed to CUDA c?alloc)",
        advice.BY_STAGE,
        fatal=False,
        at_any_level=True,
    ),
    CUDA_CALL,
)

_DISK_FULL = "[Nn]o space left on device|[Dd]isk quota exceeded|Not enough disk space|StorageFull"

_DISK = (
    LogRule(
        "disk",
        Weight.CAUSE,
        r"(?:Error while creating shared memory segment|failed to extend /dev/shm)"
        r"|ERROR: Unexpected bus error encountered in worker",
        advice.SHARED_MEMORY,
        fatal=False,
        at_any_level=True,
    ),
    LogRule(
        "disk",
        Weight.CAUSE,
        r"(?:/dev/shm|</torch_).{0,120}No space left|No space left.{0,40}/dev/shm"
        r"|unable to (?:allocate shared memory|write to file </torch_)"
        r"|(?:insufficient|out of) shared memory(?! *, Required)|Unexpected bus error encountered",
        advice.SHARED_MEMORY,
    ),
    LogRule(
        "disk",
        Weight.CAUSE,
        rf"^[\w.]*(?:Error|Exception)[\w()]*: .*(?:{_DISK_FULL})|OutOfDiskError"
        r"|PytorchStreamWriter failed writing|inline_container.{0,20}unexpected pos",
        advice.DISK,
    ),
    LogRule("disk", Weight.SYMPTOM, rf"^.*(?:{_DISK_FULL})", advice.DISK, fatal=False),
    LogRule(
        "disk",
        Weight.EXCEPTION,
        r"Input/output error|Stale file handle|Read-only file system|File too large"
        r"|Cannot send after transport endpoint shutdown",
        advice.FILE_SYSTEM,
        fatal=False,
    ),
)

RESOURCE_RULES = (*_SCHEDULER, *_HARDWARE, *_HOST_MEMORY, *_GPU_MEMORY, *_DISK)
