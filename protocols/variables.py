"""Declare rlvram's own environment variables, grouped by who sets them and who may see them.

The payload, the gate and shell code cannot import this module, so all code spells the names out.
tests/test_variables.py fails on a name that is not declared here.
"""

from collections.abc import Mapping

# The user sets these, and every process inherits them.
USER_VARIABLES = {
    "RLVRAM_SITE": "the site file",
    "RLVRAM_PYTHON": "the Python in which an sbatch script finds rlvram",
    "RLVRAM_SYSFS_ROOT": "the folder to read in place of /sys",
}
# A job's script sets these for rlvram's own processes in that job. No trainer sees them.
JOB_VARIABLES = {
    "RLVRAM_SBATCH_VARIABLES": "the names of the SBATCH_ variables that the job was submitted with",
    "RLVRAM_SETUP_LINES": "the site's set-up lines, for the shell that is about to run them",
    "RLVRAM_SETUP_SHA256": "the hash of the site's set-up lines, once they have run",
    "RLVRAM_ENVIRONMENT_FD": "an open file with the environment from before those lines",
    "RLVRAM_ARRAY_SIZE": "the number of tasks in each array of a chain",
    "RLVRAM_SUBMISSION": "the number of the submission, in a later array of a chain",
    "RLVRAM_JOB_SCRIPT": "the path of the script, which is submitted again for the next array",
    "RLVRAM_SCRIPT_ARGUMENTS": "how many arguments that script passed on to `claim`",
    "RLVRAM_FIRST_JOB": "set only by an earlier release's script, which `claim` then refuses",
}
# Each run sets these for its own trainer, which never inherits one from an outer run.
RUN_VARIABLES = {
    # For any trainer.
    "RLVRAM_CONFIG": "a JSON file with the run's configuration",
    "RLVRAM_SEED": "the run's seed",
    "RLVRAM_EVENTS": "the file to which the trainer appends its stages and steps",
    "RLVRAM_GPU_UUIDS": "the GPUs that are sampled",
    "RLVRAM_NODE_RANK": "this node's number, on several nodes",
    "RLVRAM_NODES": "the number of nodes, if there are several",
    "RLVRAM_HEAD_ADDRESS": "the address of node 0, on several nodes",
    # For each Python under `measure`.
    "RLVRAM_ENDINGS": "the file to which it reports how it ended",
    # For the hook in verl.
    "RLVRAM_SCRATCH": "the run's private folder on this node",
    "RLVRAM_ALLOCATOR_TRACE": "the folder for the allocator trace",
    "RLVRAM_ALLOCATOR_SYNC": "1 to wait for the device before each allocator reading",
    "RLVRAM_SYNCS_ALL_WEIGHTS": "1 if vLLM on a CPU must keep its weights replaceable",
    "RLVRAM_NODE_ADDRESS": "the address at which the other nodes reach this one",
    "RLVRAM_RAY_NODES": "how many nodes the head's Ray waits for",
    "RLVRAM_RAY_INVITATION": "the file that tells the other nodes how to join Ray",
    # For a trial of a user's script.
    "RLVRAM_TRIAL": "the gate's orders, as JSON",
    "RLVRAM_SCRIPT": "the hook's orders, as JSON",
    "RLVRAM_INPUTS": "what a walkthrough asks about verl's inputs, as JSON",
    # The gate and the hook set these for the processes below them.
    "RLVRAM_TRIAL_PLACE": "which of the script's containers a command runs in",
    "RLVRAM_CONTAINER": "the script's container, for the other nodes to enter, as JSON",
    "RLVRAM_SCRIPT_STALE": "the files that a skipped command would have written, as JSON",
    "RLVRAM_SCRIPT_APPLIED": "1 in the processes that verl and Ray start",
    "RLVRAM_HEAD_EVENTS": "the head's events file, on the other nodes",
}


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a trainer may inherit: all but those of a job or of another run."""
    return {
        name: value
        for name, value in environment.items()
        if name not in JOB_VARIABLES and name not in RUN_VARIABLES
    }
