"""The rules for a run that is set up wrongly. Patterns see every digit as 0."""

from functools import partial

from ...protocols.vocabulary import Reason, Stage
from .log_rule import LogRule, Weight

# A message that is only ever printed by a program that gives up.
_refusal = partial(LogRule, Reason.CONFIGURATION, Weight.CAUSE, stage=Stage.INITIALIZING)
# An exception that also appears in good runs, where something catches it.
_mistake = partial(LogRule, Reason.CONFIGURATION, Weight.EXCEPTION, fatal=False)
# What a native library prints as it dies because the job's limits are too tight.
_limit = partial(LogRule, Reason.CONFIGURATION, Weight.SYMPTOM, at_any_level=True, only_first=True)

SETUP_RULES = (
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
)

# Tried on an exception that no rule knows, if a library's check of its settings raised it.
REFUSED_SETTING = _mistake(r"\b(?:Assertion|Value|NotImplemented)Error\b", "refused_setting")
