"""Whether SmolVLM names more subjects as a fallback when its prompt has the starter's keywords or caption.

python -m benchmarks.told_fallback dataset_varied.json

It takes the validation photos that the starter is least sure of. A caption names the subject if it has the last word
of a reference's `subject`.
"""

import argparse
import json
from pathlib import Path

from PIL import Image

import ray_caption
from benchmarks.vision_language import MODEL
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted import load_prompted
from ray_caption.config.settings import PromptSettings
from ray_caption.images.decoding import convert
from ray_caption.text.prompts import DEFAULT_PROMPT, fill_prompt
from ray_caption.text.tokens import tokenize

PROMPTS = [
    DEFAULT_PROMPT,
    f"It may show: {{keywords}}. {DEFAULT_PROMPT}",
    f"A guess, which may be wrong: {{caption}}. {DEFAULT_PROMPT}",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--images", type=int, default=80)
    asked = parser.parse_args()
    photos = [each for each in json.loads(asked.dataset.read_text())["images"] if each["split"] == "val"]
    paths = [asked.dataset.parent / each["filepath"] / each["filename"] for each in photos]
    first = ray_caption.Captioner().caption(paths)
    doubtful = sorted(range(len(paths)), key=lambda place: first[place].confidence)[: asked.images]
    subjects = [
        {tokenize(each["subject"])[-1] for each in photos[place]["sentences"] if each["subject"]} for place in doubtful
    ]

    def named(texts: list[str]) -> set[int]:
        return {number for number, text in enumerate(texts) if subjects[number] & set(tokenize(text))}

    print(f"The starter names {len(named([first[place].text for place in doubtful]))} of {len(doubtful)}", flush=True)
    # Each prompt is run as the default one is, with its answer begun and cut to one sentence.
    spec = load_prompted(f"hf:{MODEL}", PromptSettings(), "auto")
    answer, options = spec.answerer(DeviceConfig("cpu", "auto")), spec.inputs.decode_options(10**9)
    jpegs, untold = [convert(Image.open(paths[place]), options) for place in doubtful], set()
    rows = [{"keywords": ", ".join(first[place].keywords), "caption": first[place].text} for place in doubtful]
    wrong_keywords = [
        {tokenize(word)[-1] for word in first[place].keywords}.difference(
            *(tokenize(each["raw"]) for each in photos[place]["sentences"])
        )
        for place in doubtful
    ]
    for prompt in PROMPTS:
        texts = []
        for start in range(0, len(rows), 8):
            replies = answer(jpegs[start : start + 8], [fill_prompt(prompt, row) for row in rows[start : start + 8]])
            texts += [reply.caption.text if reply.caption else "" for reply in replies]
        right = named(texts)
        repeated = sum(bool(wrong & set(tokenize(text))) for wrong, text in zip(wrong_keywords, texts, strict=True))
        untold = right if prompt == DEFAULT_PROMPT else untold
        print(
            f"{prompt!r}: {len(right)} ({len(right - untold)} gained, {len(untold - right)} lost). "
            f"{repeated} have a keyword that no reference has",
            *texts[:5],
            sep="\n  ",
            flush=True,
        )


if __name__ == "__main__":
    main()
