"""The log rules, in the order in which they are tried. Patterns see every digit as 0."""

from functools import partial

from ...frameworks.log_format import log_formats
from ...protocols.vocabulary import Reason, Stage
from .log_rule import LogRule, Weight
from .setup_rules import SETUP_RULES

_scheduler = partial(LogRule, ends_run=True, by_scheduler=True, at_any_level=True)
_hardware = partial(LogRule, Reason.HARDWARE, Weight.CAUSE, overrules_gpu_memory=True)
_host_memory = partial(LogRule, Reason.HOST_MEMORY, Weight.CAUSE)
_gpu = partial(LogRule, Reason.GPU_MEMORY, Weight.CAUSE)
_disk = partial(LogRule, Reason.DISK, Weight.CAUSE)
_death = partial(LogRule, Reason.UNKNOWN, Weight.DEATH, cause="process_died")
_echo = partial(LogRule, Reason.UNKNOWN, Weight.ECHO)
# A shell reports a dead child. The script goes on, and may have killed that helper itself.
_shell = partial(
    LogRule,
    Reason.UNKNOWN,
    fatal=False,
    at_any_level=True,
    tells_exit_code=True,
    unless=r"Killed +(?:nohup |\S+=\S* )*(?:\S*/)?(?:sleep|tail|watch|tensorboard|\w+-smi|ray start"
    r"|(?:trl )?vllm.serve"
    # A helper is known by its own name, and not by that of its folder.
    r"|(?:python|bash|sh)\S* (?:-[mu] )*(?:\S*[/._-])?(?:server?|router|monitor)(?:\.py|\.sh)?"
    r"(?!\S))\b",
)

_CHILD = r"(?:line \d+: +\d+ |^\d+ |^(?=\D+$))"  # as bash, a bash pipeline and dash begin it
_AND_COMMAND = r"(?:$| \(core dumped\)|  )"
_CANCELLED = r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED|TERMINATED)\b.{0,80}"
_CAPTURE_FAILED = r"Capture (?:\w+ )?(?:cuda|CUDA) graph failed: "
_DISK_FULL = "[Nn]o space left on device|[Dd]isk quota exceeded|Not enough disk space|StorageFull"

PINNED_MEMORY = _host_memory(
    r"NCCL WARN Failed to CUDA host alloc"
    r"|(?:cuda|hip)(?:HostAlloc|HostMalloc|MallocHost|HostRegister).{0,80}(?:memory|failed)"
    r"|cudaError error: \d \(out of memory\).{0,80}func=(?:pause|offload)",
    "pinned_memory",
    at_any_level=True,
    overrules_gpu_memory=True,
)
CUDA_CALL = _gpu(
    r"(?:CUDA|HIP) (?:(?:driver|runtime) )?[Ee]rror(?: \(\d\))? ?: out of memory"
    r"|(?:cuda|hip)Error(?:MemoryAllocation|OutOfMemory)|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Triton Error \[(?:CUDA|HIP)\]: .{0,30}out of memory|DEVICE_ALLOCATION_FAILED"
    r"|(?:CU|HIP)(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|miopenStatusAllocFailed"
    r"|rocblas_status_memory_error|Failed to CUDA c?alloc"
    r"|MIOpen.{0,200}Memory not available to allocate buffer"
    r"|(?:Cuda|CUDA|HIP|Hip|MIOpen) (?:failure|[Ee]rror).{0,120}['(]out of memory"
)
HYDRA_BANNER = _echo(r"Error executing job with overrides", ends_run=True)

_wait = partial(LogRule, weight=Weight.WAIT, fatal=False, at_any_level=True)
_at_start = partial(_wait, stage=Stage.INITIALIZING)
# Unlike the other waits, this one does not end by itself on a cluster of a fixed size.
UNSCHEDULABLE = _at_start(
    Reason.CONFIGURATION,
    pattern=r"No available node types can fulfill|tasks with infeasible resource requests",
    cause="ray_resources",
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
    _scheduler(Reason.UNKNOWN, Weight.DEATH, _CANCELLED, "cancelled"),
    # A GPU is faulty.
    _hardware(
        r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|GPU is lost"
        r"|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|NVMLError_(?:GpuIsLost|ResetRequired)"
        r"|Unable to determine the device handle for GPU|GPU requires reset"
        r"|over nvlink or a hardware error|system not yet initialized|hipErrorECCNotCorrectable"
    ),
    _hardware(
        r"NVRM: .{0,120}fallen off the bus|GPU has fallen off the bus\.?$"
        r"|NCCL WARN (?:Cuda|HIP) failure.{0,8}'uncorrectable"
        r"|amdgpu.{0,60}uncorrectable hardware error|HW Exception by GPU.{0,80}reason ?: ?ECC",
        unless=r"\b0 uncorrectable",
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
        r"|ObjectStoreFullError|not enough memory: you tried to allocate|Not enough host memory"
    ),
    LogRule(Reason.HOST_MEMORY, Weight.EXCEPTION, r"^MemoryError\b", fatal=False),
    # GPU memory ran out.
    LogRule(
        Reason.CONFIGURATION,
        Weight.CAUSE,
        r"(?:No available memory|The model's max seq len).{0,200}VLLM_CPU_KVCACHE_SPACE",
        "bad_variable",
    ),
    _gpu(
        r"No available memory for the cache blocks|larger than the available KV cache memory"
        r"|larger than the maximum number of tokens that can be stored in KV cache"
        r"|auto-fit max_model_len: not enough GPU memory|exceeds available Mamba cache blocks"
        # The rest are SGLang's messages.
        r"|Not enough memory\. Please try to increase --mem-fraction-static"
        r"|leave no GPU memory for the KV cache|leaves no room for the full KV pool"
        r"|Not enough GPU memory for hybrid|state cache is too small to serve any requests"
        r"|Memory pool size is too small",
        "cache_too_small",
        Stage.INITIALIZING,
    ),
    _gpu(
        r"(?:(?:Prefill|Decode) o|(?:^|(?<=Error: ))O)ut of memory\. Try to lower your batch size",
        "token_pool_full",
        Stage.ROLLOUT,
    ),
    _gpu(
        r"Free memory on device.{0,80}is less than|less than the engine's budget",
        "budget_not_free",
        Stage.INITIALIZING,
    ),
    _gpu(r"(?:CUDA )?out of memory occurred when warming up", "engine_warm_up", Stage.INITIALIZING),
    _gpu(
        rf"{_CAPTURE_FAILED}(?:CUDA|HIP) (?:error: )?out of memory",
        "graph_capture",
        Stage.INITIALIZING,
    ),
    _gpu(
        r"Failed to load model - not enough GPU memory",
        "engine_weights",
        Stage.INITIALIZING,
    ),
    _gpu(
        r"(?:(?:CUDA|HIP) Error: )?out of memory at \S*cumem_allocator"
        # torch_memory_saver, with which SGLang releases and resumes its memory.
        r"|(?:CUresult|cudaError|hipError(?:_t)?) error:? +(?:result=)?\d \(out of memory\)",
        "engine_wake_up",
        Stage.WEIGHT_SYNC,
    ),
    _gpu(
        r"CUresult error:? +result=\d .{0,80}func=cu_mem_create",
        "engine_wake_up",
        Stage.WEIGHT_SYNC,
        unless=r"result=(?!2 )",  # its early releases print only the code
    ),
    _gpu(
        # ROCm also reports a lack of threads or events this way, so little memory must be free.
        r"HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,300}Available Free mem ?: \d{1,3} MB",
        at_any_level=True,
    ),
    _gpu(
        r"(?:CUDA|HIP) out of memory(?:[.:,!]| \(| while | during | on |$)"
        r"|^torch\.(?:cuda\.)?OutOfMemoryError|instance of 'c\d+::(?:CUDA)?OutOfMemoryError"
        r"|Allocation on device \d+ would exceed allowed memory|cupy\S+OutOfMemoryError"
    ),
    _gpu(
        r"NCCL WARN (?:.{0,20}(?:Cuda|HIP) failure.{0,8}'out of memory'|Failed to CUDA c?alloc)",
        fatal=False,
        at_any_level=True,
    ),
    CUDA_CALL,
    # A disk is full, or has failed.
    _disk(
        r"(?:Error while creating shared memory segment|failed to extend /dev/shm)"
        r"|ERROR: Unexpected bus error encountered in worker",
        "shared_memory_full",
        fatal=False,
        at_any_level=True,
    ),
    _disk(
        r"(?:/dev/shm|</torch_).{0,120}No space left|No space left.{0,40}/dev/shm"
        r"|unable to (?:allocate shared memory|write to file </torch_)"
        r"|(?:insufficient|out of) shared memory(?! *, Required)|Unexpected bus error encountered",
        "shared_memory_full",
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
        "file_system_failed",
        fatal=False,
    ),
    *SETUP_RULES,
    # Processes crashed, or lost each other.
    LogRule(
        Reason.UNKNOWN,
        Weight.CAUSE,
        r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
        r"|(?:CUDA|HIP) error: (?:unspecified launch failure|misaligned address)",
        "kernel_failed",
    ),
    LogRule(
        Reason.UNKNOWN,
        Weight.CAUSE,
        r"Memory access fault by GPU node|HW Exception by GPU node"
        r"|[Aa]borting with error ?: HSA_STATUS_ERROR_(?!OUT_OF_RESOURCES)",
        "kernel_failed",
        at_any_level=True,
    ),
    LogRule(
        Reason.UNKNOWN,
        Weight.CAUSE,
        r"Error in memory profiling\. Initial|Memory usage increased after sleeping",
        "shared_gpu",
    ),
    LogRule(Reason.UNKNOWN, Weight.CAUSE, r"is/are busy or unavailable", "busy_gpu"),
    LogRule(
        Reason.COMMUNICATION,
        Weight.SYMPTOM,
        r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
        r"|Timed out waiting \d+ms for (?:recv|send) operation|failed to pass monitoredBarrier",
        "stalled_collective",
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.SYMPTOM,
        r"waiting for clients\. \d+/\d+ clients joined|Rendezvous(?:Timeout|Connection)Error"
        r"|client socket has (?:timed out|failed to connect)|Timed out initializing process group",
        "ranks_missing",
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.SYMPTOM,
        r"Dist(?:Network|Store)Error|nccl(?:Remote|System|Internal)Error"
        r"|NCCL (?:error.{0,160}(?:remote process exited|unhandled system)|communicator was abort)"
        r"|gloo.{0,120}(?:Connection (?:closed|reset|refused)|Timed out|[Rr]ead error)"
        r"|Gloo connectFullMesh failed"
        r"|server socket has failed to listen|EADDRINUSE|store->get\(.{0,80}got error",
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.EXCEPTION,
        r"(?:Failed|Unable) to connect to (?:GCS|Ray cluster)|Timed out waiting for .{0,40}GCS",
        "ray_head_unreachable",
        fatal=False,
    ),
    LogRule(
        Reason.COMMUNICATION,
        Weight.EXCEPTION,
        r"Address already in use|^ConnectionRefusedError|Socket Timeout"
        r"|Connection (?:reset|closed) by peer|Timed out waiting for .{0,40}raylet",
        fatal=False,
    ),
    LogRule(
        Reason.NODE_FAILURE,
        Weight.SYMPTOM,
        r"NodeDiedError|has been marked dead because the detector has missed too many heartbeats",
        at_any_level=True,
    ),
    LogRule(
        Reason.UNKNOWN,
        Weight.EXCEPTION,
        r"Server failed to (?:become healthy|start) within|Router health check failed after",
        "server_did_not_start",
        Stage.INITIALIZING,
        fatal=False,
    ),
    LogRule(
        Reason.UNKNOWN,
        Weight.EXCEPTION,
        r"DataLoader worker \(pid.{0,200}(?:is killed by signal|exited unexpectedly)",
        "data_worker_died",
        fatal=False,
    ),
    _shell(Weight.DEATH, rf"{_CHILD}Killed{_AND_COMMAND}", "process_died"),
    _shell(Weight.DEATH, rf"{_CHILD}Segmentation fault{_AND_COMMAND}", "crashed", fatal=True),
    # These often follow an exception, as the process ends.
    _shell(
        Weight.ECHO,
        rf"{_CHILD}(?:(?:Aborted|Bus error|Illegal instruction){_AND_COMMAND}"
        r"|(?<=\d )Floating point exception|Floating point exception(?:$| \(core))",
        "crashed",
    ),
    _death(
        r"The actor died unexpectedly|WorkerCrashedError|A worker died or was killed while"
        r"|Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)"
        r"|(?:Worker|Engine core) proc \S+ died unexpectedly|Segmentation fault"
    ),
    _death(r"[Aa]borting with error ?: HSA_STATUS_ERROR_OUT_OF_RESOURCES", at_any_level=True),
    _death(
        r"srun: error: \S+ tasks? \S+ Killed|traceback : Signal \d+ \(SIG(?:KILL|SEGV|BUS)\)"
        r"|failed \(exitcode: -\d+\) local_rank|sigkill_handler\].* exits with return code = -\d",
        unless=r"(?:exitcode:|return code =) -(?!(?:7|9|11)\b)",  # an abort follows its cause
        fatal=False,
        at_any_level=True,
    ),
    HYDRA_BANNER,
    _echo(r"Job 'raysubmit_\w+' failed$", ends_run=True, at_any_level=True),  # of `ray job submit`
    _echo(
        r"Engine core initialization failed|terminate called after throwing|ChildFailedError",
        ends_run=True,
    ),
    _echo(
        r"Engine(?:Dead|Generate)Error|EngineCore (?:failed to start|encountered a fatal error)"
        r"|error raised in its creation task|WorkerProc (?:failed to start|initialization failed)"
        r"|Fatal Python error: |NCCL error in: "
        r"|(?:Scheduler|Manager|Controller) hit an exception|Received sigquit from a child"
        rf"|Rank \d+ scheduler is dead|{_CAPTURE_FAILED}"
    ),
    _echo(
        r"RayTaskError|ProcessRaisedException|CalledProcessError|^ncclUnhandledCudaError"
        r"|FailedJobError|InstantiationException|srun: error: \S+ tasks? \S+ Exited with"
        r"|api\.SignalException|Server process terminated unexpectedly",
        fatal=False,
    ),
    LogRule(Reason.COMMUNICATION, Weight.SYMPTOM, r"^torch\S+DistBackendError"),
    # The run waits for something.
    UNSCHEDULABLE,
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"cannot be scheduled right now|Waiting for register center actor"
        r"|[Ww]aiting for (?:\w+ ){0,3}placement group",
        cause="ray_resources",
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"srun: Job \d+ step creation (?:temporarily|still) disabled",
        cause="srun_step_pending",
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Failed to connect to GCS at address|Unable to connect to GCS"
        r"|waiting for GCS to become available",
        cause="ray_head_unreachable",
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Waiting in store based barrier|client socket has (?:failed to connect|timed out)"
        r"|Waiting for \d+ local, \d+ remote core engine proc\(s\) to connect",
        cause="ranks_missing",
    ),
    # These two also match what job scripts print in their own loops.
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"Server is not up yet|(?i:waiting for (?:the )?(?:vllm|sglang|rollout)? ?server)",
        cause="server_did_not_start",
        unless=r"(?i)shut ?down|\b(?:stop|exit|terminate)\b",
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"(?i:waiting for .{0,30}\b(?:nodes?|workers?)\b.{0,30}\b(?:join|connect)"
        r"|waiting for (?:all |\d+ |more )+(?:ray )?nodes)",
        cause="nodes_missing",
    ),
    _wait(
        Reason.TIMEOUT,
        pattern=r"No available shared memory broadcast block found",
        cause="engine_stalled",
    ),
)

OTHER_EXCEPTION = LogRule(Reason.UNKNOWN, Weight.EXCEPTION, "", fatal=False)
# A failed allocation gets one of these rules if its size and its frames call for it.
GARBLED_SIZE = LogRule(Reason.COMMUNICATION, Weight.SYMPTOM, "", "garbled_size")
ABSURD_SIZE = LogRule(Reason.UNKNOWN, Weight.DEATH, "", "absurd_size")

# A line is parsed only if it holds one of these, in upper or lower case. Each rule's lines must.
CUES = (
    *(b"error", b"exception", b"traceback", b'", line ', b"ray::", b"fatal", b"interrupt"),
    *(b" memory", b"oom-kill", b"pin_memory", b"nccl ", b"nvrm", b"fallen off", b"gpu is lost"),
    *(b"watchdog", b"timed", b"time limit", b"preempted", b"cancelled", b"killed", b"died"),
    *(b"could not ", b" input '", b"missing equal", b"primary config", b"ambiguous value"),
    *(b"not found", b"no such file", b"no module", b"denied", b"no space", b"quota", b"terminate"),
    *(b"duplicate gpu", b"segmentation", b"marked dead", b"device handle", b"failed to cuda"),
    *(b"_alloc_failed", b"[prompt]", b"[response]", b"[ground_truth]", b"[score]"),
    *(b"temporarily", b"access fault", b"sigquit", b"is dead", b"went on after", b"peer access"),
    *(each.finish_cue for each in log_formats().values() if each.finish_cue),
    *(b"waiting ", b"not up yet", b"no available", b"infeasible", b"be scheduled", b"to gcs"),
    *(b"client socket", b"step creation", b"aborted", b"illegal", b"' failed", b"(exitcode: "),
    b"training progress: 000%",
)
