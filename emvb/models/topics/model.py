"""`LDA`: documents as mixtures of topics."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data
from emvb.data.columns import listing
from emvb.data.counts import as_corpus
from emvb.data.profile import Profile
from emvb.data.word_tables import COUNT, WORD
from emvb.errors import EmvbWarning, InputError, require_count
from emvb.layouts import Layout
from emvb.models.base import MOST_COMPONENTS, Model
from emvb.models.topics.documents import Documents, frequencies, lengths_of, vocabulary_of
from emvb.models.topics.joint import TopicJoint
from emvb.models.topics.lifted import LiftedTopicJoint
from emvb.priors.part import Setting

#: The most numbers in the topics (k × vocabulary), and in the proportions (k × documents).
MOST_TOPIC_CELLS, MOST_PROPORTIONS = 10_000_000, 50_000_000
#: Past these, differences of ln Γ and ψ lose the bound's last digits.
_CONCENTRATIONS = 1e-8, 1e8


@dataclass(frozen=True)
class LDA(Model):
    """Latent Dirichlet allocation: each document mixes k topics, each a distribution over words.

    Args:
        k: The number of topics.

    The other arguments are those of `Model`. The prior's keys are `concentration`, for a
    document's proportions, and `topic_concentration`.
    """

    k: int

    name: ClassVar[str] = "lda"
    layout: ClassVar[Layout] = Documents()
    scaled_prior: ClassVar[bool] = False
    most_levels: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", require_count("k", self.k, most=MOST_COMPONENTS))

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        """Training documents, checked. See `emvb.data.counts.as_corpus`."""
        data = self.prepare(as_corpus(source, columns, **_without_labels(roles)))
        if data.n < 1 - 1e-6:
            raise InputError("the documents hold no words, or their weights leave less than one")
        return data

    def read_new(self, source: Any, profile: Profile, **roles: Any) -> Data:
        """Documents to predict or score, without the words that no training document used."""
        known = vocabulary_of(profile)
        corpus = as_corpus(source, like=(profile.columns, known), **_without_labels(roles))
        seen = np.zeros(len(corpus.vocabulary), dtype=bool)
        seen[: len(known)] = profile.extras["seen"]
        said = frequencies(replace(corpus, weights=None))
        if len(unseen := np.flatnonzero(~seen & (said > 0))):
            examples = listing([corpus.vocabulary[word] for word in unseen], most=5)
            if not said[seen].any():
                raise InputError(f"no training document used any of these words: {examples}")
            warnings.warn(
                f"left out {said[unseen].sum():,.0f} of {said.sum():,.0f} words, which no training "
                f"document used: {examples}",
                EmvbWarning,
                stacklevel=4,
            )
        return replace(corpus.only(seen), levels=profile.levels)

    def unit_columns(self, roles: Mapping[str, Any]) -> tuple[str, ...] | None:
        return super().unit_columns(roles) or ()

    def read_part(self, source: Any, profile: Profile, **roles: Any) -> Data:
        known = vocabulary_of(profile)
        corpus = as_corpus(source, like=(profile.columns, known), **_without_labels(roles))
        if "sequence" in roles and (new := corpus.vocabulary[len(known) :]):
            raise InputError(f"the words {listing(new)} were not found on the first pass")
        # In a wide table, any other columns were not asked for.
        chosen = corpus.only(np.arange(len(corpus.vocabulary)) < len(known))
        return self.layout.prepare(replace(chosen, levels=profile.levels))

    def profile(self, data: Data) -> Profile:
        said, documents = zip(
            *data.map(lambda part: (frequencies(part) > 0, len(lengths_of(part)))), strict=True
        )
        # Given topics say what every word's probability is, whatever the training data.
        seen = np.any(said, axis=0) | ("topics" in self.fixed)
        extras = {"documents": np.array(sum(documents)), "seen": seen.astype(np.int8)}
        return replace(super().profile(data), extras=extras)

    def lifts(self, summable: bool) -> bool:
        return not summable

    def assemble(self, setting: Setting) -> TopicJoint:
        profile = setting.profile
        words, documents = len(vocabulary_of(profile)), profile.extras.get("documents", 0)
        limits = {"words": (words, MOST_TOPIC_CELLS), "documents": (documents, MOST_PROPORTIONS)}
        for what, (size, most) in limits.items():
            if self.k * size > most:
                raise InputError(
                    f"{self.k} topics × {size:,} {what} pass the limit of {most:,}; lower k, or "
                    f"use fewer {what}"
                )
        # A topic's prior is worth this many words, which must not swamp a large vocabulary's data.
        worth = min(np.clip(words / 10, 20, 500), words)
        defaults = {"concentration": 1 / self.k, "topic_concentration": worth / words}
        alpha, eta = (
            float(setting.hyperparameter(key, value, above=_CONCENTRATIONS[0]))
            for key, value in defaults.items()
        )
        if max(alpha, eta) > _CONCENTRATIONS[1]:
            raise InputError(f"a concentration must be at most {_CONCENTRATIONS[1]:g}")
        kind = LiftedTopicJoint if setting.lifted else TopicJoint
        return kind(k=self.k, alpha=alpha, eta=eta).bind(setting)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        if not (shape := np.shape(stated.get("topics", 0))):
            raise InputError("give `topics`, of shape (k, words), in `parameters`")
        return {WORD: tuple(map(str, range(shape[-1]))), COUNT: ()}


def _without_labels(roles: Mapping[str, Any]) -> dict[str, Any]:
    if roles.get("labels") is not None:
        raise InputError("a document mixes topics, so it has no label; drop `labels`")
    return {key: value for key, value in roles.items() if key != "labels"}
