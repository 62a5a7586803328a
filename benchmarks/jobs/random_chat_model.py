"""Writes a Llama with random weights, 0.38 GiB a layer, for `transformers serve`.

python benchmarks/jobs/random_chat_model.py FOLDER LAYERS
"""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = 1000

folder, layers = sys.argv[1], int(sys.argv[2])
words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="w0", eos_token="w1")
tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
tokenizer.save_pretrained(folder)
config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=layers, eos_token_id=1)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    LlamaForCausalLM(config).save_pretrained(folder)
