"""Group relative policy optimization with TRL, with every prompt and completion split over all ranks.

torchrun --nproc-per-node 2 examples/trl/grpo.py --model_name_or_path Qwen/Qwen3-0.6B \\
    --dataset_name trl-lib/tldr --output_dir runs/grpo
"""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config

from ringattn_nn import SPConfig, hf  # new


def varied_words(completion_ids, **_):
    return [len(set(ids)) / len(ids) for ids in completion_ids]


script, args, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
options = {
    "model": model.model_name_or_path,
    "reward_funcs": varied_words,
    "args": args,
    "train_dataset": load_dataset(script.dataset_name, split=script.dataset_train_split),
    "peft_config": get_peft_config(model),
}
trainer = hf.sequence_parallel(GRPOTrainer)(**options, sp_config=SPConfig.from_degrees(ring=args.world_size))  # changed
trainer.train()
trainer.save_model()
