"""Supervised fine-tuning with TRL, with every sequence split over all ranks.

torchrun --nproc-per-node 2 examples/trl/sft.py --model_name_or_path Qwen/Qwen3-0.6B \\
    --dataset_name trl-lib/Capybara --output_dir runs/sft --packing --max_length 32768
"""

from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

from ringattn_nn import SPConfig, hf  # new

script, args, model = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
options = {
    "model": model.model_name_or_path,
    "args": args,
    "train_dataset": load_dataset(script.dataset_name, split=script.dataset_train_split),
    "peft_config": get_peft_config(model),
}
trainer = hf.sequence_parallel(SFTTrainer)(**options, sp_config=SPConfig.from_degrees(ring=args.world_size))  # changed
trainer.train()
trainer.save_model()
