// What users of transformers, TRL, peft, axolotl, LLaMA-Factory and Megatron write first.

#include "deck/deck_keys.hpp"

namespace sheaf {
namespace {

struct Equivalent {
  std::vector<const char*> names;  ///< in whichever section they stand
  const char* advice;
};

const std::vector<Equivalent>& equivalents() {
  static const std::vector<Equivalent> all{
      {{"batch_size", "train_batch_size", "global_batch_size"},
       "a step holds 'train.packs_per_step' packs over all ranks, each of 'packing.token_budget' tokens"},
      {{"per_device_train_batch_size", "micro_batch_size", "per_device_eval_batch_size", "eval_batch_size"},
       "'train.packs_per_step' counts a step's packs over all ranks, and 'train.packs_per_pass' those that a "
       "rank runs at once"},
      {{"gradient_accumulation_steps", "grad_accum", "accumulate_grad_batches"},
       "gradients add up over 'train.packs_per_step' packs, which counts those of all ranks"},
      {{"max_length", "max_seq_length", "max_seq_len", "seq_length", "seq_len", "sequence_len",
        "sequence_length", "cutoff_len", "block_size", "context_length"},
       "use 'packing.token_budget'"},
      {{"sample_packing", "padding_free"}, "documents are always packed; see 'packing.token_budget'"},
      {{"learning_rate"}, "use 'optimizer.lr'"},
      {{"lr_scheduler_type", "lr_scheduler", "scheduler", "lr_decay_style"}, "use 'optimizer.schedule'"},
      {{"lr_warmup_iters", "num_warmup_steps"}, "use 'optimizer.warmup_steps'"},
      {{"lr_warmup_fraction"}, "use 'optimizer.warmup_ratio'"},
      {{"lr_wsd_decay_iters", "num_decay_steps"}, "use 'optimizer.decay_steps'"},
      {{"min_learning_rate"}, "use 'optimizer.min_lr'"},
      {{"max_grad_norm", "clip_grad", "grad_clip", "gradient_clipping"}, "use 'optimizer.clip'"},
      {{"adam_beta1", "adam_beta2", "beta1", "beta2"}, "use 'optimizer.betas'"},
      {{"adam_epsilon", "adam_eps"}, "use 'optimizer.eps'"},
      {{"num_train_epochs", "num_epochs", "max_epochs"}, "use 'train.epochs'"},
      {{"max_steps", "train_iters", "max_iters"}, "use 'train.steps'"},
      {{"eval_steps", "eval_interval", "eval_strategy", "evaluation_strategy"}, "use 'train.eval_every'"},
      {{"gradient_checkpointing", "activation_checkpointing", "recompute_activations",
        "recompute_granularity"},
       "use 'train.recompute'"},
      {{"bf16", "fp16", "fp8", "mixed_precision", "dtype", "torch_dtype"}, "use 'precision'"},
      {{"output_dir", "save_dir"}, "use 'output.dir'"},
      {{"save_steps", "save_interval", "save_strategy"}, "use 'output.checkpoint_every'"},
      {{"save_total_limit"}, "use 'output.keep_checkpoints'"},
      {{"load_best_model_at_end"}, "see 'output.keep_best'; export takes that checkpoint with --step best"},
      {{"deepspeed", "fsdp", "zero_stage", "use_distributed_optimizer"},
       "the optimizer's state is always sharded, as in ZeRO's stage 1; the 'parallel' keys split the "
       "weights"},
      {{"resume", "resume_from_checkpoint"},
       "a run always continues from the newest checkpoint in 'output.dir'"},
      {{"logging_steps", "log_interval", "report_to"}, "every step is logged, to the files in 'output.dir'"},
      {{"model_name_or_path", "base_model", "pretrained_model_name_or_path"}, "use 'model.from'"},
      {{"tokenizer_name", "tokenizer_name_or_path", "tokenizer_model"}, "use 'data.tokenizer'"},
      {{"additional_special_tokens", "add_special_tokens", "new_special_tokens"},
       "use 'data.special_tokens'"},
      {{"dataset", "datasets", "dataset_name", "data_path", "train_file"},
       "use 'data.train', which takes files"},
      {{"eval_dataset", "validation_file", "test_datasets"}, "use 'data.eval', which takes files"},
      {{"val_set_size", "val_size", "validation_split_percentage"},
       "use 'data.held_out', a share such as 0.05"},
      {{"dataset_text_field", "text_column"}, "use 'data.text_field'"},
      {{"field_instruction", "input_key", "prompt_column"}, "use 'data.prompt_field'"},
      {{"field_output", "output_key", "response_column"}, "use 'data.completion_field'"},
      {{"assistant_only_loss", "completion_only_loss", "train_on_inputs"},
       "chats always train on the assistant's turns, and pairs on their completions"},
      {{"tensor_model_parallel_size", "tensor_parallel_size", "tp"}, "use 'parallel.tensor'"},
      {{"pipeline_model_parallel_size", "pipeline_parallel_size", "pp"}, "use 'parallel.pipeline'"},
      {{"virtual_pipeline_model_parallel_size", "vpp"}, "use 'parallel.virtual_stages'"},
      {{"fsdp", "fsdp_config", "zero_stage"}, "use 'parallel.shard'"},
      {{"context_parallel_size", "cp"}, "use 'parallel.context'"},
      {{"expert_model_parallel_size", "expert_parallel_size", "ep"}, "use 'parallel.expert'"},
      {{"r", "lora_r", "lora_rank", "use_peft"}, "use 'lora.rank'"},
      {{"lora_alpha"}, "use 'lora.alpha'"},
      {{"target_modules", "lora_target_modules", "lora_target"}, "use 'lora.targets'"}};
  return all;
}

}  // namespace

void declare_foreign_keys(KeyTable& keys) {
  for (const auto& [names, advice] : equivalents()) {
    for (const char* name : names) keys.add_advice(name, advice);
  }
}

}  // namespace sheaf
