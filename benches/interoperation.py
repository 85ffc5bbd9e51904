#!/usr/bin/env python3
"""Checks that transformers or peft makes of a saved folder what `tightrope generate` does.

It prints one JSON line, and fails if the greedy tokens differ or a logit is off by more than 1e-3.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `tightrope finetune --out` wrote")
    parser.add_argument("--prompt", default="First Citizen:\nBefore we proceed any further,")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--tightrope", default="target/release/tightrope")
    args, options = parser.parse_known_args()

    command = [args.tightrope, "generate", "--model", args.folder, "--prompt", args.prompt]
    command += ["--max-tokens", str(args.tokens), "--temperature", "0", "--logits", "--json"]
    ours = json.loads(subprocess.run(command + options, check=True, stdout=subprocess.PIPE).stdout)

    if (args.folder / "adapter_config.json").exists():
        model = AutoPeftModelForCausalLM.from_pretrained(args.folder, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.folder)
    prompt = AutoTokenizer.from_pretrained(args.folder)(args.prompt, return_tensors="pt")
    theirs = model.eval().generate(
        **prompt,
        max_new_tokens=args.tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )

    same_tokens = theirs.sequences[0].tolist() == ours["prompt_tokens"] + ours["tokens"]
    pairs = zip(theirs.logits, ours["logits"], strict=False)
    difference = max((a[0] - torch.tensor(b)).abs().max().item() for a, b in pairs)
    result = {"same_tokens": same_tokens, "largest_logit_difference": difference}
    print(json.dumps(result | {key: ours[key] for key in ("text", "seconds", "peak_bytes")}))
    sys.exit(not same_tokens or difference > TOLERANCE)


if __name__ == "__main__":
    main()
