# Models that have short names. The first is the wizard's default.
# A name matches whatever its case and punctuation, with or without "Meta-" in front.
- {id: HuggingFaceTB/SmolLM2-1.7B-Instruct, context: 8192, aliases: ["smollm2:1.7b", smollm2]}
- {id: HuggingFaceTB/SmolLM2-360M-Instruct, context: 8192, aliases: ["smollm2:360m"]}
- {id: HuggingFaceTB/SmolLM2-135M-Instruct, context: 8192, aliases: ["smollm2:135m"]}
- {id: meta-llama/Llama-3.2-1B-Instruct, context: 131072, gated: true, aliases: ["llama3.2:1b"]}
- {id: meta-llama/Llama-3.2-3B-Instruct, context: 131072, gated: true, aliases: ["llama3.2:3b"]}
- {id: meta-llama/Llama-3.1-8B-Instruct, context: 131072, gated: true, aliases: ["llama3.1:8b"]}
- {id: meta-llama/Llama-3.1-70B-Instruct, context: 131072, gated: true, aliases: ["llama3.1:70b"]}
- {id: meta-llama/Llama-3.1-405B-Instruct, context: 131072, gated: true, aliases: ["llama3.1:405b"]}
- {id: meta-llama/Llama-3.3-70B-Instruct, context: 131072, gated: true, aliases: ["llama3.3:70b"]}
- {id: meta-llama/Llama-3.2-1B, context: 131072, gated: true}
- {id: meta-llama/Llama-3.2-3B, context: 131072, gated: true}
- {id: meta-llama/Llama-3.1-8B, context: 131072, gated: true}
- {id: meta-llama/Llama-3.1-70B, context: 131072, gated: true}
- {id: meta-llama/Llama-3.1-405B, context: 131072, gated: true}
- {id: EleutherAI/pythia-160m, context: 2048}
