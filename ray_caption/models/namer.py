"""Names what an image shows, from its pooled vector and the text vectors of a list of names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.artifacts.name_list import Name, NameList

NO_NAME = -1
MAX_KEYWORDS = 8
MIN_KEYWORD_SCORE = 0.05
MIN_SHARE = 0.005
"""A name with a smaller share of the softmax has a probability of 0."""
_VOTERS, _CANDIDATES = 96, 32
"""Only the best rows vote, and only the names with most votes are scored. The rest have next to no probability."""
_TINY, _MOST = 1e-6, 0.9


class Naming(NamedTuple):
    """What a batch of images shows. Indices point into `Namer.names`."""

    subject: Tensor
    """(B,), the one name to say. It is `NO_NAME` only for a list with `only_own`."""
    subject_probability: Tensor
    keywords: Tensor
    """(B, MAX_KEYWORDS), best first, and padded with `NO_NAME`."""
    keyword_scores: Tensor
    """The probability that each keyword is right, and 0 for padding."""
    is_non_photo: Tensor


class Candidates(NamedTuple):
    """Each image's likeliest names, (B, C), before their probabilities are calibrated."""

    names: Tensor
    shares: Tensor
    """A name's share of the softmax over all rows, with the shares of its kinds."""
    signals: Tensor
    """(B, C, S), for the calibration."""
    non_photo_share: Tensor
    """(B,)"""


class Namer(nn.Module):
    """Zero-shot naming, with a fall back to the general name.

    A softmax over the rows' cosines gives each a share, and a row votes for its name and for every more general one.
    The subject has the most votes times worth, so "owl" wins when it is clear, and "bird" when owl and hawk are close.
    A softmax gives a photo's second thing too little, so a small network turns votes into probabilities.
    """

    row_vectors: Tensor
    row_bias: Tensor
    row_lineage: Tensor
    """The names that each row votes for. Short lineages repeat their last name, and `row_votes` is 0 there."""
    row_votes: Tensor
    row_is_non_photo: Tensor
    vectors: Tensor
    """A unit vector for each of `names`."""
    lineage: Tensor
    traits: Tensor
    worth: Tensor
    is_own: Tensor
    is_non_photo: Tensor
    is_keyword: Tensor
    hidden: Tensor
    output: Tensor

    def __init__(self, source: NameList) -> None:
        super().__init__()
        self.names: tuple[Name, ...] = source.names
        self._scoring, self._only_own = source.scoring, source.only_own
        for name, value in _tables(source).items():
            self.register_buffer(name, value, persistent=False)  # The list is stored, and not these.

    def forward(self, pooled: Tensor) -> Naming:
        """From (B, D) vectors in the text encoder's space, of any length and float type."""
        # Cosines differ in their third decimal, so they stay in float32.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            found = self.candidates(pooled)
            probabilities = self._probabilities(found)
        is_non_photo = found.non_photo_share > self._scoring.non_photo_share
        best, has_subject = self._choose_subject(found, is_non_photo)

        # Broad names, such as "device" and "container", would fill the list and say little.
        is_subject = torch.zeros_like(found.names, dtype=torch.bool).scatter(1, best, has_subject[:, None])
        is_listed = self.is_keyword[found.names] | is_subject
        scores, order = (probabilities * is_listed).sort(dim=1, descending=True, stable=True)
        padding = (0, MAX_KEYWORDS - scores.shape[1])  # A negative one cuts.
        scores, keywords = F.pad(scores, padding), F.pad(found.names.gather(1, order), padding)
        is_kept = scores >= MIN_KEYWORD_SCORE
        return Naming(
            subject=found.names.gather(1, best)[:, 0].where(has_subject, NO_NAME),
            subject_probability=probabilities.gather(1, best)[:, 0] * has_subject,
            keywords=keywords.where(is_kept, NO_NAME),
            keyword_scores=scores * is_kept,
            is_non_photo=is_non_photo,
        )

    def candidates(self, pooled: Tensor) -> Candidates:
        images = F.normalize(pooled.to(self.row_vectors.dtype).nan_to_num(0, 0, 0), dim=1)
        cosines = images @ self.row_vectors.T
        row_shares = (self._scoring.scale * cosines + self.row_bias).softmax(dim=1)
        votes, voters = row_shares.topk(min(_VOTERS, len(self.row_vectors)), dim=1)

        voted_for = self.row_lineage[voters]
        empty = cosines.new_zeros(len(images), len(self.names))
        all_shares = empty.scatter_add(1, voted_for.flatten(1), (votes[:, :, None] * self.row_votes[voters]).flatten(1))
        voter_cosines = cosines.gather(1, voters)[:, :, None].expand_as(voted_for)
        best_cosines = empty.scatter_reduce(1, voted_for.flatten(1), voter_cosines.flatten(1), "amax")
        shares, names = all_shares.topk(min(_CANDIDATES, len(self.names)), dim=1)

        # A near-synonym of the best row matches the image because that row does. A second thing matches by itself.
        vectors, best_row = self.vectors[names], self.row_vectors[voters[:, 0]]
        cosine, likeness = (vectors @ torch.stack([images, best_row], dim=2)).unbind(dim=2)
        signals = [
            shares.clamp_min(_TINY).log() / 5,
            shares,
            10 * best_cosines.gather(1, names),
            10 * cosine,
            10 * voter_cosines[:, 0, :1].expand_as(shares),
            5 * (1 - likeness),
            (names[:, :, None] == voted_for[:, :1]).any(dim=2),
        ]
        return Candidates(
            names,
            shares,
            signals=torch.cat([torch.stack(signals, dim=2), self.traits[names]], dim=2),
            non_photo_share=row_shares @ self.row_is_non_photo,
        )

    def _choose_subject(self, found: Candidates, is_non_photo: Tensor) -> tuple[Tensor, Tensor]:
        """Its place among the candidates, (B, 1), and whether there is one, (B,)."""
        is_own = self.is_own[found.names]
        # A non-photo is called by its kind, or by a name of the user's.
        fits = ~is_non_photo[:, None] | self.is_non_photo[found.names] | is_own
        merit = found.shares * self.worth[found.names] * fits
        best = merit.argmax(dim=1, keepdim=True)
        if not self._only_own:
            return best, torch.ones_like(is_non_photo)
        # Ours have competed. Where "poodle" has won, the user's "dog" is still right.
        covers_winner = self._covers(found).take_along_dim(best[:, None], dim=2)[:, :, 0] & is_own
        return (merit * covers_winner).argmax(dim=1, keepdim=True), covers_winner.any(dim=1)

    def _probabilities(self, found: Candidates) -> Tensor:
        probabilities = calibrated_logits(found.signals, self.hidden, self.output).sigmoid() * (
            found.shares >= MIN_SHARE
        )
        # A general name is at least as likely as any of its kinds.
        return (probabilities[:, None] * self._covers(found)).amax(dim=2)

    def _covers(self, found: Candidates) -> Tensor:
        """(B, C, C): whether one candidate is another, or a general name for it."""
        is_above = (self.lineage[found.names][:, None] == found.names[:, :, None, None]).any(dim=3)
        # "Bird" covers "crane" only when it got the crane's votes, and "machine" did not.
        return is_above & (found.shares[:, :, None] >= _MOST * found.shares[:, None])


def calibrated_logits(signals: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
    return F.linear(signals, hidden[:, :-1], hidden[:, -1]).tanh() @ output[:-1] + output[-1]


def _tables(source: NameList) -> dict[str, Tensor]:
    """The list as tensors, one entry for each row or for each name."""
    scoring, rows, names = source.scoring, source.rows, source.names
    lineages = [source.lineage(row) for row in rows]
    depth = max(map(len, lineages))
    row_lineage = torch.tensor([each + each[-1:] * (depth - len(each)) for each in lineages])
    row_votes = (torch.arange(depth) < torch.tensor([len(each) for each in lineages])[:, None]).float()
    row_vectors = torch.from_numpy(source.vectors)
    first_rows = {row.name: at for at, row in reversed(list(enumerate(rows)))}
    first = [first_rows[name.name] for name in names]

    def worth(name: Name) -> float:
        if name.level == "broad":
            return scoring.broad_worth
        steps = sum(names[at].level != "broad" for at in source.lineage(name)[1:])
        if name.level == "specific" and steps:  # "Dog" will do for a beagle, but "animal" will not for an ocelot.
            return 0.0
        return scoring.step_worth ** (steps + name.own)

    voters = torch.zeros(len(names)).index_add(0, row_lineage.flatten(), row_votes.flatten())
    traits = [
        [name.level == "broad", name.level == "specific", name.kind == "place", name.kind == "person"] for name in names
    ]
    return {
        "row_vectors": row_vectors,
        "row_bias": torch.tensor(
            [sum(scoring.biases.get(trait, 0.0) for trait in sorted(source.traits(row))) for row in rows]
        ),
        "row_lineage": row_lineage,
        "row_votes": row_votes,
        "row_is_non_photo": torch.tensor([float(row.kind == "non-photo") for row in rows]),
        "vectors": row_vectors[first],
        "lineage": row_lineage[first],
        "traits": torch.cat([torch.tensor(traits), voters[:, None].log() / 3], dim=1),
        "worth": torch.tensor([worth(name) for name in names]),
        "is_own": torch.tensor([name.own for name in names]),
        "is_non_photo": torch.tensor([name.kind == "non-photo" for name in names]),
        "is_keyword": torch.tensor([name.own or not (source.only_own or name.level == "broad") for name in names]),
        "hidden": torch.tensor(scoring.hidden),
        "output": torch.tensor(scoring.output),
    }
