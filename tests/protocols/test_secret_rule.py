"""What counts as a secret, and what must stay readable."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.verl import NEWEST, verl_folder

from rlvram.cli.output import print_json
from rlvram.protocols import secrets
from rlvram.protocols.secrets import hidden, hidden_data, hidden_words, may_be_equal, remember

VALUE = "Zq81xw7Lp0aa55TTb9k3"
# Each holds the value at `@@`.
COMMANDS = r"""
env HF_TOKEN=@@ bash run.sh
export WANDB_API_KEY=@@
export HUGGING_FACE_HUB_TOKEN=@@ MODEL=a
AWS_SECRET_ACCESS_KEY=@@ python3 up.py
env HF_TOKEN_WRITE=@@ OTHER=1
env OPENAI_KEY=@@
env DB_PASS=@@ MYSQL_PWD=@@
python3 judge.py --api-key @@ --steps 2
python3 judge.py --api_key=@@
python3 judge.py --accessToken @@
python3 -m main +x.wandb_api_key=@@ data.prompt_key=question
python3 -m main +judge.key=@@
python3 -m main ++reward.password=@@
python3 -m main +ray_kwargs.ray_init.runtime_env.env_vars.X_TOKEN=@@
python3 -m main '+ray_kwargs.ray_init.runtime_env.env_vars={X_TOKEN:@@,B:1}'
python3 -m main '+x.env={X_TOKEN: "@@", B: 1}'
ray job submit --runtime-env-json '{"env_vars": {"WANDB_API_KEY": "@@"}}' -- python3
ray job submit '--runtime-env-json={"env_vars":{"HF_TOKEN":"@@"}}'
bash -c 'HF_TOKEN=@@ python3 train.py'
wandb login @@
wandb login --relogin --host https://wandb.example @@
swanlab login -k @@
huggingface-cli login --token @@ --add-to-git-credential
hf auth login --token=@@
docker login -u me -p @@ registry.example
git clone https://me:@@@git.example/a.git
git clone https://@@@git.example/a.git
curl -H 'Authorization: Bearer @@' https://judge.example
curl -u me:@@ https://judge.example
curl 'https://judge.example/v1?token=@@'
aws configure set aws_secret_access_key @@
python3 -m main '+judge.api_keys=[@@]' '+judge.keys=[@@,@@]'
python3 -m main "+judge.api_keys=['@@', '@@']"
python3 -m main '+judge.api_keys={one:@@,more:[@@]}'
python3 judge.py --api-keys '["@@"]'
env TEACHER_KEY=@@ JUDGE_MODEL_KEY=@@ API_KEY_NAME=@@ WANDB_API=@@
python3 -m main +reward.judge_model_key=@@ +x.judge_token=@@ +x.hf_token_ro=@@
python3 -m main '+x.api_key=${oc.env:K,@@}' '+x.url=${oc.env:API_KEY,@@}'
python3 -m main '+x.api_key=${oc.env:K,${oc.env:OTHER,@@}}'
python3 -m main '+x.api_keys=[${oc.env:K},${oc.env:L,@@}]'
curl 'https://store.example/a?sig=@@'
""".strip().splitlines()
TEXTS = r"""
export WANDB_API_KEY="@@"; python3 train.py
export WANDB_API_KEY=${WANDB_API_KEY:-@@}
echo @@ | docker login --password-stdin
(TaskRunner pid=7) "  'wandb_api_key': '@@',\n"
{\"api_key\": \"@@\"}
api_key: @@
Error executing job with overrides: ['a=1', '+x.api_key=@@']
os.environ["HF_TOKEN"] = "@@"
wandb.login(key="@@")
{'api_keys': ['@@', '@@'], 'model': 'Qwen2.5-3B-Instruct'}
export API_KEYS=(@@ "@@")
export API_KEY=${OTHER:-@@}
""".strip().splitlines()
HARMLESS = r"""
actor.ppo_max_token_len_per_gpu=16384 rollout.max_num_batched_tokens=8192 --max-tokens 512
data.tokenizer=Qwen/Qwen2.5-3B TOKENIZERS_PARALLELISM=false model.tokenizer_path=/m/Tok3nizer9
data.prompt_key=Prompt2Text data.reward_fn_key=data_source PROMPT_KEY=question
LABEL_KEY=ground_truth INPUT_KEY=question
pad_token=[PAD] eos_token=<|im_end|> --pad-token PAD pad_token_id=151643 balance_dp_token=True
teacher_models.teacher_model1.key=openai/gsm8k teacher.key=geo3k_train
export HF_TOKEN=$HF_TOKEN WANDB_API_KEY="${WANDB_API_KEY}" HF_TOKEN_PATH=/a/b API_KEY=$(cat k)
+x.api_key=${oc.env:API_KEY} api_key=null use_auth_token=True RAY_AUTH_MODE=token
+x.good_token=151645 +x.entropy_token=0.2 +x.max_gen_token=131072 MAX_GEN_TOKEN=131072
+data.input_key=problemStatement +data.gt_key=Answer_GT RUN_KEY=actor_rollout_ref.actor
+x.split_token=#### +x.loss_agg_token=mean +x.stop_tokens=[151645,151643] +x.api_keys=[]
+x.model_key=Qwen2ForCausalLM +x.api_key=??? ${HF_TOKEN:?missing} name=sk-qwen2_5-7b-grpo-math
KeyError: 'model.layers.0.self_attn.q_proj.weight'
full_key: actor_rollout_ref.actor.ppo_micro_batch_size2
Missing key: Layer0.weight
SyntaxError: invalid token: expected a name
Run wandb login to continue. Your password: required.
HF_TOKEN= python3 train.py
run.sh: line 3: HF_TOKEN: unbound variable
hf_transfer hf_config_overrides_for_the_model task-runner-of-the-main-process
http://localhost:8000/v1 git@host.example:a/b.git 5871471c0ffee5871471c0ffee5871471c0ffee0
""".strip().splitlines()


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets._hidden_word.cache_clear()
    secrets._hidden_value.cache_clear()
    secrets._hidden_text.cache_clear()


@pytest.mark.parametrize("line", [*COMMANDS, *TEXTS])
def test_the_value_goes_and_the_rest_stays(line):
    text, expected = line.replace("@@", VALUE), line.replace("@@", "***")
    assert (hidden(text), hidden(expected)) == (expected, expected)
    if line in COMMANDS:
        assert hidden_words(shlex.split(text)) == shlex.split(expected)
    remember(text)
    assert hidden(f"{VALUE} was refused") == "*** was refused"


@pytest.mark.parametrize("prefix", ["hf_", "sk-", "sk-proj-", "ghp_", "github_pat_", "glpat-"])
def test_a_well_known_shape_needs_no_name(prefix):
    assert hidden(f"bash run.sh {prefix}{VALUE}.") == "bash run.sh ***."


@pytest.mark.parametrize("line", HARMLESS)
def test_settings_and_errors_stay_readable(line):
    assert hidden(line) == line
    assert hidden_words(line.split()) == line.split()


@pytest.mark.verl
def test_nothing_in_verls_own_configuration_is_a_secret():
    files = list(verl_folder(NEWEST).parent.glob("*/verl/trainer/config/**/*.yaml"))
    assert len(files) > 30
    for file in files:
        config = yaml.load(file.read_text(), yaml.CSafeLoader)
        assert hidden_data(config) == config, file


def test_a_word_is_hidden_whole():
    words = ["env", "PASSWORD=two words; & more", "a", "--password", "x y", "+a.token='p q'"]
    assert hidden_words(words) == [
        "env",
        "PASSWORD=***",
        "a",
        "--password",
        "***",
        "+a.token='***'",
    ]


@pytest.mark.parametrize("value", [f"?{VALUE}", f"[{VALUE}", f"({VALUE}", f"${VALUE}", "123456"])
def test_a_password_may_start_with_any_sign(value):
    assert hidden_words([f"+x.password={value}"]) == ["+x.password=***"]


def test_all_that_a_mapping_of_secrets_holds_is_hidden():
    config = {"api_keys": {"judge": [VALUE]}, "good_token": 151645}
    assert hidden_data(config) == {"api_keys": {"judge": ["***"]}, "good_token": 151645}


def test_json_keeps_what_rlvram_made_itself(capsys):
    remember({"A_TOKEN": "micro_batch_size"})
    made = ["actor.micro_batch_size=2"]
    print_json({"overrides": made, "script": made}, exact=["overrides"])
    assert json.loads(capsys.readouterr().out) == {"overrides": made, "script": ["actor.***=2"]}


def test_a_plain_word_or_a_file_is_not_hidden_elsewhere():
    remember({"PASSWORD": "allocate", "A_TOKEN": "20000000", "CREDENTIALS": sys.executable})
    text = f"{sys.executable}: Tried to allocate 20000000 bytes"
    assert hidden(text) == text


def test_json_inside_a_text_stays_json():
    orders = json.dumps({"overrides": ['++a.api_key="x\\" y"'], "always": {"n": [2, "2"]}})
    found = json.loads(hidden_data({"ORDERS": orders})["ORDERS"])
    assert found == {"overrides": ['++a.api_key="***"'], "always": {"n": [2, "2"]}}


def test_a_hidden_value_may_equal_only_what_surrounds_it_alike():
    assert may_be_equal("s3://me:***@host/a", f"s3://me:{VALUE}@host/a")
    assert not may_be_equal("s3://me:***@host/a", f"s3://me:{VALUE}@host/b")
    assert not may_be_equal(2, "2")


@given(st.lists(st.text("ab1=:'\" -", max_size=6), max_size=4), st.text(min_size=1, max_size=20))
def test_any_secret_comes_back_exactly(others, value):
    words, kept = [*others, f"+a.api_key=x{value}", "--token", f"y{value}"], []

    def stand_in(secret):
        kept.append(secret)
        return f"<<{len(kept) - 1}>>"

    replaced = secrets.replaced_words(words, stand_in)
    assert re.fullmatch(r"\+a.api_key=<<\d+>> --token <<\d+>>", " ".join(replaced[-3:]))
    assert [re.sub(r"<<(\d+)>>", lambda n: kept[int(n[1])], word) for word in replaced] == words


def test_the_logs_that_we_keep_hold_no_secret():
    for log in Path(__file__).parents[1].glob("data/logs/**/*.log"):
        for line in log.read_text(errors="replace").splitlines():
            assert hidden(line) == line, log


def test_a_clean_command_does_not_clear_one_that_differs_only_in_digits():
    clean, secret = "name=run-20417-x5583", "name=run-90417-x5583"
    assert hidden_data({"command": [clean], "id": clean}) == {"command": [clean], "id": clean}
    secrets.remember_values(["run-90417-x5583"])
    hidden_everywhere = {"command": ["name=***"], "id": "name=***"}
    assert hidden_data({"command": [secret], "id": secret}) == hidden_everywhere
    assert hidden_words([clean]) == [clean]
    assert hidden_words([f"wandb_v2_{VALUE[::-1]}"]) != ["***"]
    assert hidden_words([f"wandb_v1_{VALUE[::-1]}"]) == ["***"]


def test_json_in_a_text_may_have_keys_that_differ_only_in_digits():
    text = json.dumps({"token1": "Zx8kQ2mPw9Lr4T", "token2": ""})
    assert json.loads(hidden_data(text)) == {"token1": "***", "token2": ""}
