"""A round from plan to outcome, for both of Flower's APIs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from flwr_kldselect.log import listing, logger
from flwr_kldselect.protocol import NO_SAMPLES, Histogram, Quota
from flwr_kldselect.selection.counts import Floats, widen
from flwr_kldselect.selection.divergence import kld
from flwr_kldselect.selection.plan import Plan
from flwr_kldselect.selection.planner import NoCandidatesError, plan_round
from flwr_kldselect.selection.quota_math import drawn_counts
from flwr_kldselect.server.backoff import Backoff
from flwr_kldselect.server.census import Census
from flwr_kldselect.server.channel import Channel, NodeId
from flwr_kldselect.server.gathering import Gathering
from flwr_kldselect.server.options import ServerOptions
from flwr_kldselect.server.report import RoundReport, describe
from flwr_kldselect.server.roster import Roster

_STARVATION_CHECK_ROUNDS = 10


@dataclass(frozen=True)
class Update:
    """What the coordinator needs to know of a well-formed train reply."""

    num_examples: float
    histogram: Histogram | None = None


class Coordinator:
    """Plans each round, and draws the consequences of its replies."""

    def __init__(self, options: ServerOptions, channel: Channel) -> None:
        self.options = options
        self.roster = Roster(options)
        self.census = Census(self.roster, options, channel)
        self.gathering = Gathering(self.census, self.roster, options, channel)
        self._has_begun = False
        self.train_rests: Backoff[str] = Backoff("training")
        self.reports: dict[int, RoundReport] = {}
        self.last_failure: str | None = None
        self._evaluate_rests: Backoff[NodeId] = Backoff("evaluation")
        self._open: tuple[RoundReport, Floats] | None = None
        self._absent: set[int] = set()
        self._warned: set[str] = set()

    @property
    def has_open_round(self) -> bool:
        """Tell whether the last round was planned, but never aggregated."""
        return self._open is not None

    def open_round(self, server_round: int) -> dict[NodeId, Quota]:
        """Return the cohort and its quotas, or nothing if the round must be skipped."""
        roster = self.roster
        self._open = None
        self.census.look()
        roster.forget_the_long_gone()
        if self._has_begun:
            self.census.poll()
        else:
            self.gathering.run_pre_round()
            self._has_begun = True
        self.train_rests.keep_only(roster.rows.__contains__)
        self._evaluate_rests.keep_only(self.census.connected.__contains__)
        plan = self._plan(server_round)
        if plan is None:
            roster.skip_round()
            return {}

        keys = tuple(roster.keys[row] for row in plan.clients)
        offsets = roster.state.asked[plan.clients].astype(np.int64)
        roster.state = plan.state
        report = RoundReport(
            server_round=server_round,
            clients=keys,
            node_ids=tuple(roster.node_of[key] for key in keys),
            quotas=plan.quotas,
            kld=plan.kld,
            stop_reason=plan.stop_reason,
            kept=plan.kept,
            missing_classes=plan.missing_classes,
            absent_classes=plan.absent_classes,
        )
        self._open = report, plan.target
        self._keep(report)
        logger.info(describe(report))
        self._report_absent_classes(set(plan.absent_classes))
        self._report_starvation()
        return {
            node_id: Quota(quota, offset, self._client_seed(key), plan.state.round)
            for node_id, key, quota, offset in zip(
                report.node_ids, keys, plan.quotas, offsets, strict=True
            )
        }

    def close_round(
        self, updates: Mapping[NodeId, Update], causes: Mapping[NodeId, str]
    ) -> tuple[dict[NodeId, float], RoundReport | None]:
        """Return the weight of each update to aggregate, in the cohort's order."""
        if self._open is None:
            return {}, None
        (report, target), self._open = self._open, None
        roster = self.roster
        corrections = {n: u.histogram for n, u in updates.items() if u.histogram is not None}
        causes = {**causes, **roster.enrol(corrections)}

        weights: dict[NodeId, float] = {}
        width = roster.histograms.shape[1]
        pooled, verified = np.zeros(width), True
        for node_id, key, quota in zip(
            report.node_ids, report.clients, widen(report.quotas, width), strict=True
        ):
            if node_id in causes or node_id not in updates:
                cause = causes.get(node_id, "no reply")
                self.train_rests.fail(key, roster.state.round, roster.name(node_id), cause)
                self.last_failure = f"{roster.name(node_id)}, for one: {cause}"
                if NO_SAMPLES in cause:
                    self.census.ask_again(node_id)
                continue
            self.train_rests.succeed(key)
            total, reported = int(quota.sum()), updates[node_id].num_examples
            weights[node_id] = min(reported, total)
            drawn = drawn_counts(quota, roster.histograms[roster.rows[key]])
            pooled += drawn * (weights[node_id] / total)
            verified &= reported == total and key not in roster.noisy
            if reported != total:
                self._warn_once(
                    "weight",
                    f"{roster.name(node_id)} reported {reported:,} examples for a quota "
                    f"of {total:,}, so it may have ignored the quota. It counts for "
                    "the smaller number, and the KL of such rounds is marked "
                    "unverified. Train on QuotaSampler or with_quota, and report "
                    "that length",
                )

        report = replace(
            report,
            replied=tuple(roster.key_of[node_id] for node_id in weights),
            realised_kld=_realised_kld(pooled, widen(target, width)),
            verified=verified and bool(weights),
        )
        self._keep(report)
        _report_shortfall(report)
        return weights, report

    def unfit_for_evaluation(self) -> set[NodeId]:
        """Return the nodes that federated evaluation should not wait for."""
        now, node_of = self.roster.state.round, self.roster.node_of
        resting = {node_of[key] for key in self.train_rests.resting(now) if key in node_of}
        return resting | self._evaluate_rests.resting(now) | self.census.unproven()

    def close_evaluation(self, asked: list[NodeId], causes: Mapping[NodeId, str]) -> None:
        """Rest the nodes that failed, from evaluation only: they may still train well."""
        for node_id in asked:
            if node_id in causes:
                name = self.roster.name(node_id)
                self._evaluate_rests.fail(node_id, self.roster.state.round, name, causes[node_id])
            else:
                self._evaluate_rests.succeed(node_id)
        if causes:
            logger.info(
                "KLDSelect: expected %d evaluation replies, found %d usable",
                len(asked),
                len(asked) - len(causes),
            )

    def describe_settings(self) -> str:
        """Return the main settings, for a summary."""
        options = self.options
        return (
            f"selector {options.selector_name}, {options.min_clients} to "
            f"{options.max_clients} clients, KL threshold {options.kld_threshold:g}, "
            f"seed {options.seed}"
        )

    def _plan(self, server_round: int) -> Plan | None:
        plan = self._try_plan(self.train_rests.resting(self.roster.now))
        # Rests are counted in rounds, and a skipped round takes no time. So rather than
        # run through the rounds idly, wait for nodes, and take those at rest if need be.
        if plan is None and self.gathering.await_cohort():
            plan = self._try_plan(self.train_rests.resting(self.roster.now)) or self._try_plan(
                set()
            )
        if plan is None:
            logger.warning(
                "KLDSelect: round %d is skipped: expected at least %d nodes with data for "
                "the target, but found %d with any among %d connected",
                server_round,
                self.options.min_clients,
                self.roster.num_with_data(),
                len(self.census.connected),
            )
        return plan

    def _try_plan(self, resting: set[str]) -> Plan | None:
        try:
            plan = plan_round(self.roster.available(resting), self.options, self.roster.state)
        except NoCandidatesError:
            return None
        return plan if len(plan.clients) >= self.options.min_clients else None

    def _client_seed(self, key: str) -> int:
        digest = hashlib.sha256(f"{self.options.seed}/{key}".encode()).digest()
        return int.from_bytes(digest[:7], "big")

    def _keep(self, report: RoundReport) -> None:
        self.reports[report.server_round] = report
        if len(self.reports) > self.options.keep_plans:
            del self.reports[next(iter(self.reports))]

    def _report_absent_classes(self, absent: set[int]) -> None:
        if absent - self._absent:
            logger.warning(
                "KLDSelect: no available node holds class %s, so the target leaves it out",
                listing(sorted(absent - self._absent)),
            )
        self._absent = absent

    def _report_starvation(self) -> None:
        state = self.roster.state
        if state.round % _STARVATION_CHECK_ROUNDS or "starved" in self._warned:
            return
        # A node whose last turn failed goes unused through no fault of the selector.
        failing = self.train_rests.records
        picks = state.picks[self.roster.available(failing).any(axis=1)]
        used = np.count_nonzero(picks)
        # Random picks would have reached about two thirds of this many, or more.
        if used < min(int(picks.sum()), len(picks)) / 2:
            self._warn_once(
                "starved",
                f"the federation is starved: selector {self.options.selector_name} has "
                f"used only {used} of {len(picks)} clients in {state.round} rounds. "
                "selector='balanced' gives every client its turn",
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("KLDSelect: %s", text)


def _realised_kld(pooled: Floats, target: Floats) -> float | None:
    # A node whose data changed may have drawn classes outside the target.
    pooled = pooled * (target > 0)
    return kld(pooled, target) if pooled.any() else None


def _report_shortfall(report: RoundReport) -> None:
    expected, found = len(report.clients), len(report.replied)
    if not found:
        logger.warning(
            "KLDSelect round %d: expected %d updates, found none usable. The model is kept",
            report.server_round,
            expected,
        )
    elif found < expected and report.realised_kld is not None:
        logger.info(
            "KLDSelect round %d: expected %d updates, found %d usable. KL %.4f planned, "
            "%.4f realised",
            report.server_round,
            expected,
            found,
            report.kld,
            report.realised_kld,
        )
