"""The log rules, in the order in which they are tried. Patterns see every digit as 0."""

from functools import partial

from ...frameworks.log_format import log_formats
from ...protocols.vocabulary import Reason, Stage
from .log_rule import LogRule, Weight

_scheduler = partial(LogRule, ends_run=True, by_scheduler=True, at_any_level=True)
_hardware = partial(LogRule, Reason.HARDWARE, Weight.CAUSE, overrules_gpu_memory=True)
_host_memory = partial(LogRule, Reason.HOST_MEMORY, Weight.CAUSE)
_gpu = partial(LogRule, Reason.GPU_MEMORY, Weight.CAUSE)
_disk = partial(LogRule, Reason.DISK, Weight.CAUSE)
_death = partial(LogRule, Reason.UNKNOWN, Weight.DEATH, cause="process_died")
_echo = partial(LogRule, Reason.UNKNOWN, Weight.ECHO)
# A message that is only ever printed by a program that gives up.
_refusal = partial(LogRule, Reason.CONFIGURATION, Weight.CAUSE, stage=Stage.INITIALIZING)
# An exception that also appears in good runs, where something catches it.
_mistake = partial(LogRule, Reason.CONFIGURATION, Weight.EXCEPTION, fatal=False)
# What a native library prints as it dies because the job's limits are too tight.
_limit = partial(LogRule, Reason.CONFIGURATION, Weight.SYMPTOM, at_any_level=True, only_first=True)
_crash = partial(LogRule, Reason.UNKNOWN, Weight.CAUSE)
_lost_contact = partial(LogRule, Reason.COMMUNICATION, Weight.SYMPTOM)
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

_wait = partial(LogRule, fatal=False, at_any_level=True)
_wait_for_resources = partial(_wait, Reason.CONFIGURATION, Weight.WAIT, stage=Stage.INITIALIZING)
_wait_for_peers = partial(_wait, Reason.COMMUNICATION, Weight.WAIT, stage=Stage.INITIALIZING)
# Unlike the other waits, this one does not end by itself on a cluster of a fixed size.
UNSCHEDULABLE = _wait_for_resources(
    r"No available node types can fulfill|tasks with infeasible resource requests",
    "ray_resources",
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
    # A program refused to start.
    _refusal(r"rlvram: configuration error: ", "refused_by_rlvram", at_any_level=True),
    _refusal(
        r"Could not (?:override '|(?:append to|delete from) config\.)|Error parsing override '"
        r"|hydra\.errors\.(?:ConfigComposition|MissingConfig|OverrideParse)"
        r"|Ambiguous value for argument '"
        r"|(?:mismatched|extraneous) input '.{0,200}' expecting|no viable alternative at input '"
        r"|LexerNoViableAltException|Error merging override |missing EQUAL at '"
        r"|Cannot find primary config '|In '[\w/.]+': Could not (?:find|load) '",
        "bad_override",
    ),
    _refusal(
        r"Expandable segments are not compatible with memory pool"
        r"|MemPool doesn't currently support expandable_segments"
        r"|TorchMemorySaver is disabled .{0,40}because expandable_segments"
        r"|is incompatible with PYTORCH_\w*ALLOC_CONF=expandable_segments"
        r"|expandable_segment_ INTERNAL ASSERT FAILED",
        "expandable_segments",
    ),
    _refusal(
        r"pidfd_getfd: Operation not permitted|does not support the pidfd_\w+ syscall"
        r"|Tensors allocated with expandable_segments:True cannot be shared",
        "tensor_sharing_forbidden",
        stage=None,
    ),
    _refusal(
        r"Unrecognized (?:CachingAllocator option|key '.{0,80}' in .{0,20}allocator config)"
        r"|CachingAllocator option \w+ too small|Expected a single True/False argument for"
        r"|Unknown allocator backend|garbage_collect\w+ (?:too (?:small|big)|is invalid)",
        "bad_allocator_option",
    ),
    _refusal(
        r"Using V\d \w*LLMEngine, but envs\.VLLM_USE_V\d=False"
        r"|(?:backends have been removed|require the V\d engine)\. Set VLLM_USE_V\d",
        "needs_vllm_v1",
    ),
    _refusal(
        r"Using V\d \w*LLMEngine, but envs\.VLLM_USE_V\d=True"
        r"|VLLM_USE_V\d=\d is not supported with",
        "refused_by_vllm_v1",
    ),
    _refusal(
        r"Please don't set ROCR_VISIBLE_DEVICES|Inconsistent GPU visibility env vars"
        r"|Please use (?:the same HIP_VISIBLE_DEVICES or|HIP_VISIBLE_DEVICES instead of ROCR)",
        "visible_devices_conflict",
    ),
    _refusal(r"AF_UNIX path length cannot exceed", "socket_path_too_long"),
    _refusal(
        r"srun: error: .{0,120}(?:CPU binding outside of job step|Unable to satisfy cpu bind)"
        r"|srun: fatal: .{0,160}(?:mutually exclusive|set by two different environment variables)",
        "nested_srun",
        at_any_level=True,
    ),
    _refusal(
        r"(?:sbatch|srun|salloc): error: .{0,80}(?:[Ii]nvalid (?:partition|account|qos|generic res"
        r"|feature|wckey|job array)|node configuration is not available|violates accounting/QOS"
        r"|time limit is invalid|More processors requested than permitted"
        r"|Memory specification can not be satisfied)",
        "slurm_refused",
        at_any_level=True,
    ),
    _refusal(
        r"FATAL: +(?:.{0,40}could not open image|container creation failed: "
        r".{0,300}(?:doesn't exist|Permission denied)"
        r"|.{0,200}(?:executable file not found|image format not recognized))",
        "bad_container",
        at_any_level=True,
    ),
    _refusal(
        r"Duplicate GPU detected ?: rank"
        r"|Attempting to start raylet with \d+ GPU|Ray does not allocate any GPUs on the driver",
        "gpus_not_visible",
    ),
    _refusal(
        r"number of required \w+ exceeds the total number of available"
        r"|World size \(\d+\) is larger than the number of available GPUs"
        r"|please ensure that world_size \(\d+\) is less than|Cannot provide a placement group"
        r"|You don't have enough GPUs available in a current node|Current node has no GPU available"
        r"|tensor parallel size should be less than or equal to the world size"
        r"|local rank \d+ is out of bounds|local_world_size \(\d+\) (?:must be less|exceeds)",
        "too_few_gpus",
    ),
    _refusal(r"Total available GPUs \S+ is less than", "ray_lacks_gpus"),
    _refusal(r"cannot be satisfied in this ray cluster", "ray_resources"),
    # If the server writes to the same log, its own failure is the cause.
    LogRule(
        Reason.CONFIGURATION,
        Weight.SYMPTOM,
        r"The vLLM server can't be reached at",
        "server_did_not_start",
        Stage.INITIALIZING,
    ),
    _refusal(
        r"The vLLM server at \S+ (?:does not expose|does not serve|has no weight-transfer)"
        r"|use the same CUDA device .{0,80}for multiple distinct roles",
        "server_options",
    ),
    _refusal(
        r"is too large to fit in the bucket", "weight_bucket_too_small", stage=Stage.WEIGHT_SYNC
    ),
    _refusal(r"The memory capacity is unbalanced", "unbalanced_memory"),
    _refusal(r"Sleep mode (?:is not supported on|can only be used for one)", "sleep_unsupported"),
    _refusal(
        r"(?:(?:Cuda|HIP) failure.{0,8}')?peer access is not supported between",
        "no_peer_access",
        stage=None,
    ),
    _refusal(
        r"(?:heads|world_size).{0,60} divisible by (?:ulysses|sequence.parallel)"
        r"|When using sequence parallelism .{0,60}you must enable",
        "sequence_parallel_size",
        stage=None,
    ),
    _refusal(
        r"rollout world_size: \d+ is not divisible by|tp_size \S* ?must be divisible by"
        r"|(?:heads|gpus_per_node).{0,30} be divisible by (?:tensor.(?:model.)?parallel|tp_size)"
        r"|world_size \d+ must be divisible by gpus_per_node"
        r"|tensor_parallel_size \(\d+\) must divide world size",
        "tensor_parallel_size",
    ),
    _refusal(
        r"n_gpus \(\d+\) must be divisible by model_parallel_size"
        r"|world.size \(\d+\) is not divisible by|must be a multiple of tensor_model_parallel_size",
        "model_parallel_sizes",
    ),
    _refusal(
        r"max_token_len must be greater than the sequence length"
        r"|A forced group exceeds max_token_len|Cannot satisfy max_token_len",
        "token_budget_too_small",
        stage=None,
    ),
    _refusal(r"offload_to_cpu=True and NO_SHARD is not supported", "unsharded_summon", stage=None),
    _refusal(r"To use layered_summon, you must make sure", "needs_base_model", stage=None),
    _refusal(
        r"Reward function (?:file .{0,300} not found|'.{0,80}' not found in)"
        r"|Custom (?:module|type) file .{0,300}not found|Object not found in module"
        r"|Unknown reward manager|Error loading module from '",
        "bad_custom_module",
    ),
    _refusal(
        r"disable CUDA graph \(enforce_eager = False\) if free cache engine", "needs_eager_mode"
    ),
    # Ray ran into a limit of the job.
    _limit(
        r"(?:pthread_create(?:\(\))? failed|Thread creation failed|\bthread|what\(\)|\bfork)"
        r"(?: for thread \d+ of \d+| constructor failed)?: +Resource temporarily unavailable",
        "thread_limit",
    ),
    _limit(
        r"(?:Failed|Unable) to register worker (?:\w+ )?(?:to|with) [Rr]aylet",
        "ray_did_not_start",
        Stage.INITIALIZING,
    ),
    _mistake(
        r"can't start new thread|ThreadPoolBuildError|failed to spawn thread"
        r"|^(?:BlockingIOError: \[Errno \d+\]|RuntimeError:) Resource temporarily unavailable",
        "thread_limit",
    ),
    _mistake(r"Too many open files", "open_file_limit"),
    _mistake(
        r"The current node (?:timed out during startup|has not been updated within)"
        r"|while waiting for node to startup|Failed to start GCS|Timed out waiting for node info",
        "ray_did_not_start",
        Stage.INITIALIZING,
    ),
    _mistake(
        r"Could not find any running Ray instance|Found multiple active Ray instances"
        r"|When connecting to an existing cluster, |Version mismatch: The cluster was started",
        "ray_address",
        Stage.INITIALIZING,
    ),
    _mistake(r"(?i:failed to get register_center_actor)", "ray_resources", Stage.INITIALIZING),
    # A job script goes on after such a line, unless it was its last command.
    _mistake(
        r"python[\d.]*: (?:No module named|can't open file|Error while finding module spec)"
        r"|error: execve\(\): .{0,300}(?:No such file|Permission denied)",
        "missing_software",
        Stage.INITIALIZING,
        at_any_level=True,
    ),
    _mistake(
        r": command not found$|: error while loading shared libraries: "
        r"|(?:sh|env|\d|exec): \S+ (?:No such file or directory|Permission denied|not found)$",
        "missing_software",
        Stage.INITIALIZING,
        at_any_level=True,
        exit_codes=(126, 127),
    ),
    _mistake(
        r"\.py: error: (?:unrecognized arguments|argument -|the following arguments are required)",
        "bad_override",
        Stage.INITIALIZING,
        at_any_level=True,
        exit_codes=(1, 2),
    ),
    # The run is set up wrongly.
    _mistake(
        r"^(?:ModuleNotFound|Import)Error: (?!sys\.meta_path is None|.*failed to map segment)"
        r"|PackageNotFoundError|^OSError: \S+\.so\S* "
        r"(?:cannot open shared object|undefined symbol)|^RuntimeError: Failed to import \w"
        r"|Could not find nvcc|Failed to find C compiler|No working C\+\+ compiler"
        r"|(?:No such file or directory|Permission denied): '(?:\S*/)?(?:ninja|nvcc|hipcc|gcc)'"
        r"|Ninja is required|less than the minimum required version|vllm version \S+ not supported",
        "missing_software",
    ),
    _mistake(r"FlashAttention only supports Ampere|Bfloat\d+ is only supported", "old_gpu"),
    _mistake(
        r"no kernel image is available|NVIDIA driver on your system is too old"
        r"|CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain"
        r"|Torch not compiled with CUDA|FlashAttention only supports"
        r"|HIP error: invalid device function|hipErrorNoBinaryForGpu",
        "wrong_build",
    ),
    _mistake(
        r"No CUDA GPUs are available|Found no NVIDIA driver|CUDA error: invalid device ordinal"
        r"|no CUDA-capable device is detected|CUDA driver initialization failed"
        r"|Unexpected error from cudaGetDeviceCount|Failed to infer device type"
        r"|No accelerator \(.{0,40}is available|only supported with GPUs, no GPUs found"
        r"|is not visible in \w+_VISIBLE_DEVICES|visible device ordinal \d+ is out of range"
        r"|^AssertionError: Invalid device id|device < num_gpus INTERNAL ASSERT FAILED"
        r"|invalid literal for int\(\) with base \d+: '(?:GPU|MIG)-",
        "gpus_not_visible",
    ),
    _mistake(
        r"No HIP GPUs are available|HIP error: invalid device ordinal|hipErrorNoDevice"
        r"|no ROCm-capable device is detected|Unexpected error from hipGetDeviceCount"
        r"|HIP_VISIBLE_DEVICES contains more devices than",
        "amd_gpus_not_visible",
    ),
    _mistake(
        r"environment variable \w+ expected, but not set|Environment variable '\w+' not found"
        r"|^KeyError: '(?:RANK|LOCAL_RANK|WORLD_SIZE|MASTER_(?:ADDR|PORT)|\w+_VISIBLE_DEVICES)'"
        r"|VLLM_ATTENTION_BACKEND is set to|Invalid value '.{0,80}' for VLLM_"
        r"|CUDA_HOME environment variable is not set|CUDA_DEVICE_MAX_CONNECTIONS",
        "bad_variable",
    ),
    _mistake(
        r"omegaconf\.errors\.|Key '\w+' is not in struct|Missing mandatory value: "
        r"|(?:Config|Arguments|Trainer)\.__init__\(\) got an unexpected keyword"
        r"|Error locating target '|are not used by the HfArgumentParser",
        "bad_override",
    ),
    _mistake(
        r"(?:RepositoryNotFound|RevisionNotFound|GatedRepo|LocalEntryNotFound|HFValidation)Error"
        r"|OfflineModeIsEnabled|is not a local folder and is not a valid model identifier"
        r"|trying to access a gated repo|couldn't find (?:them|it) in the cached files"
        r"|does not appear to have a file named|Incorrect path_or_model_id|Repo id must "
        r"|Can't load (?:the configuration of|tokenizer for)|Unrecognized model in "
        r"|Transformers does not recognize this architecture|trust_remote_code=True"
        r"|Model architectures .{0,120} are not supported|Error no file named "
        r"|Cannot find any model weights|Invalid repository ID or local directory"
        r"|adapter_config\.json not found"
        r"|^FileNotFoundError: .{0,400}(?:\.safetensors|/(?:config|tokenizer\w*)\.json)\b",
        "model_not_found",
    ),
    _mistake(r"^FileNotFoundError: .{0,400}_world_size_\d+_rank_\d+\.pt", "cannot_resume"),
    _mistake(
        r"FileNotFoundError: (?:.{0,400}\.(?:parquet|jsonl|csv|arrow)\b|Unable to find ')"
        r"|DatasetNotFoundError|Parquet magic bytes not found|Unsupported file format: "
        r"|^FileNotFoundError: .{0,400}/(?:train|test|val)\w*\.json\b",
        "data_not_found",
    ),
    _mistake(
        r"(?:Train|Validation) dataloader is empty|num_samples should be a positive integer",
        "too_little_data",
    ),
    _mistake(
        r"Prompt length \d+ is longer than|sequence_length=\d+ is larger than \S*max_length",
        "prompt_too_long",
    ),
    _mistake(r"UsageError: (?:api_key not configured|No API key configured)", "logger_login"),
    _mistake(r"Mesh should not be bigger than default world size", "too_few_gpus"),
    _mistake(r"Reward function is not implemented", "no_reward"),
    _mistake(r"Please set at least one of '|You have set both '", "micro_batch_keys"),
    _mistake(
        r"^(?:Assertion|Value)Error: .{0,200}(?:[Bb]atch.size|micro_bsz)"
        r".{0,120}(?:divisible|must be >=|should be larger)|only support equal chunk"
        r"|with length divisible by chunks|data size must be divisible by|\] < k_partitions"
        r"|Got (?:mini_batch_size|batch_size_per_dp)=\d+ and "
        r"|Check batch related parameters",
        "batch_indivisible",
    ),
    _mistake(
        r"^(?:Assertion|Value)Error: (?:\d+ is not divisible by \d+$"
        r"|.{0,200}(?:world_size|attention heads).{0,120}divisible)",
        "tensor_parallel_size",
    ),
    _mistake(
        r"max_num_batched_tokens (?:\(\d+\) )?(?:is smaller|must be)", "batched_tokens_too_few"
    ),
    _mistake(
        r"User-specified max_model_len \(\d+\) is greater|is longer than the maximum model length"
        r"|max_model_len \(\d+\) should be less than|is longer than the model's context length"
        r"|User-specified context_length \(\d+\) is greater"
        r"|model context length should be greater than total sequence length"
        r"|max_tokens must be at least \d, got"
        r"|Prompt length \(\d+\) (?:exceeds the model's|leaves no room)",
        "context_length",
    ),
    _mistake(
        r"greater than max_lora_rank|max_lora_rank \(\d+\) must be one of"
        r"|Target modules? .{0,200} not found in the base model",
        "bad_adapter",
    ),
    _mistake(r"alloc_req_slots runs out of memory", "request_slots"),
    _mistake(r"GPU memory utilization must be less", "bad_utilization"),
    _mistake(r"tokenizer\.chat_template is not set", "no_chat_template"),
    _mistake(
        r"validation errors? for \w+Config\b|correct the following DeepSpeed config values",
        "refused_setting",
    ),
    # Processes crashed, or lost each other.
    _crash(
        r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
        r"|(?:CUDA|HIP) error: (?:unspecified launch failure|misaligned address)",
        "kernel_failed",
    ),
    _crash(
        r"Memory access fault by GPU node|HW Exception by GPU node"
        r"|[Aa]borting with error ?: HSA_STATUS_ERROR_(?!OUT_OF_RESOURCES)",
        "kernel_failed",
        at_any_level=True,
    ),
    _crash(
        r"Error in memory profiling\. Initial|Memory usage increased after sleeping",
        "shared_gpu",
    ),
    _crash(r"is/are busy or unavailable", "busy_gpu"),
    _lost_contact(
        r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
        r"|Timed out waiting \d+ms for (?:recv|send) operation|failed to pass monitoredBarrier",
        "stalled_collective",
    ),
    _lost_contact(
        r"waiting for clients\. \d+/\d+ clients joined|Rendezvous(?:Timeout|Connection)Error"
        r"|client socket has (?:timed out|failed to connect)|Timed out initializing process group",
        "ranks_missing",
    ),
    _lost_contact(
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
    _lost_contact(r"^torch\S+DistBackendError"),
    # The run waits for something.
    UNSCHEDULABLE,
    _wait_for_resources(
        r"cannot be scheduled right now|Waiting for register center actor"
        r"|[Ww]aiting for (?:\w+ ){0,3}placement group",
        "ray_resources",
    ),
    _wait_for_resources(
        r"srun: Job \d+ step creation (?:temporarily|still) disabled",
        "srun_step_pending",
    ),
    _wait_for_peers(
        r"Failed to connect to GCS at address|Unable to connect to GCS"
        r"|waiting for GCS to become available",
        "ray_head_unreachable",
    ),
    _wait_for_peers(
        r"Waiting in store based barrier|client socket has (?:failed to connect|timed out)"
        r"|Waiting for \d+ local, \d+ remote core engine proc\(s\) to connect",
        "ranks_missing",
    ),
    # These two also match what job scripts print in their own loops.
    _wait_for_resources(
        r"Server is not up yet|(?i:waiting for (?:the )?(?:vllm|sglang|rollout)? ?server)",
        "server_did_not_start",
        unless=r"(?i)shut ?down|\b(?:stop|exit|terminate)\b",
    ),
    _wait_for_resources(
        r"(?i:waiting for .{0,30}\b(?:nodes?|workers?)\b.{0,30}\b(?:join|connect)"
        r"|waiting for (?:all |\d+ |more )+(?:ray )?nodes)",
        "nodes_missing",
    ),
    _wait(
        Reason.TIMEOUT,
        Weight.WAIT,
        r"No available shared memory broadcast block found",
        "engine_stalled",
    ),
)

OTHER_EXCEPTION = LogRule(Reason.UNKNOWN, Weight.EXCEPTION, "", fatal=False)
# A failed allocation gets one of these rules if its size and its frames call for it.
GARBLED_SIZE = _lost_contact("", "garbled_size")
ABSURD_SIZE = LogRule(Reason.UNKNOWN, Weight.DEATH, "", "absurd_size")
# Tried on an exception that no rule knows, if a library's check of its settings raised it.
REFUSED_SETTING = _mistake(r"\b(?:Assertion|Value|NotImplemented)Error\b", "refused_setting")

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
