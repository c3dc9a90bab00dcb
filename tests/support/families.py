"""What a tiny model of each family needs, beside the sizes of `tiny.random_model`."""

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NO_GROUPS = {"num_key_value_heads": ..., "head_dim": ...}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64}},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "gemma3_text": {"sliding_window": 5, "tie_word_embeddings": False},
    "cohere": {"logit_scale": 0.25, "tie_word_embeddings": False},
    "granite": {"logits_scaling": 4.0},
    "gpt2": {**NO_GROUPS, "intermediate_size": ..., "tie_word_embeddings": False},
    "gpt_neox": NO_GROUPS,
    "phi": NO_GROUPS,
    "qwen2": {"num_attention_heads": 10, "head_dim": 8},
    "llama4_text": {"attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 96},
    "gemma4_text": {
        **{"sliding_window": 5, "global_head_dim": 24, "tie_word_embeddings": False},
        **{"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8},
        **{"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    },
}
