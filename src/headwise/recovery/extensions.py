"""The paper's two extensions: a Transformer, and labels. Both are views above the gateway."""

from collections.abc import Callable
from dataclasses import replace

from headwise.arrays import Array
from headwise.checking.labels import check_labels
from headwise.checking.network import check_network
from headwise.errors import RecoveryError
from headwise.learners.fit import Fit
from headwise.learners.isolation.scores import SMALL
from headwise.learners.labels import ADVICE, learn_from_labels
from headwise.learners.units import find_network
from headwise.learners.units.walk import NOISY, Noise
from headwise.models.attention import unwrap, wrap
from headwise.models.canonical import canonical
from headwise.models.transformer import wrap_network
from headwise.precision import FLOAT_DIGITS
from headwise.probing import probe
from headwise.probing.labels import probe_labels
from headwise.probing.transformer import odd_part, require_homogeneous
from headwise.recovery.failures import RUNS, Checked, Failures, best_rejected, no_model, retry
from headwise.recovery.result import Recovery
from headwise.recovery.run import Run
from headwise.recovery.search import as_claimed, search


def search_transformer(run: Run) -> Recovery:
    gateway = run.gateway
    require_homogeneous(gateway, run.rng)
    try:
        with gateway.seen_through(odd_part):
            findings = probe(gateway, run.rng)
            # The polish doubles the cost of the heads, and the units then lose what it gained.
            needed = findings.noise > NOISY or gateway.dim <= SMALL
            heads = search(replace(run, polish=needed), findings)
    except RecoveryError as error:
        error.partial = None  # it is a model of the odd part, and no Transformer
        error.args = (f"Learning the heads from T(X) − T(−X) failed. {error}",)
        raise

    findings, odd = findings.limited_to(FLOAT_DIGITS), unwrap(heads.model).rounded
    noise = Noise(findings.noise, max(heads.error / 3, findings.noise))
    seen: list[tuple[Array, Array]] = []

    def attempt(_: int) -> Checked:
        gateway.stage = "units"
        network = find_network(gateway, odd, noise, run.rng)
        gateway.stage = "check"
        verdict = check_network(
            network, odd, gateway, findings, run.tol, heads.uncertainty, seen, run.rng
        )
        result = run.result(wrap_network(network), verdict, findings.noise, heads.method)
        return result, verdict.objection

    failed = Failures("Units", advice="docs/transformer.md lists the conditions.")
    return _passing(attempt, RUNS, failed, run)


def search_labels(run: Run) -> Recovery:
    gateway, findings = run.gateway, probe_labels(run.gateway, run.rng)

    def attempt(_: int) -> Checked:
        gateway.stage = "learn"
        found = learn_from_labels(gateway, findings, run.rng)
        gateway.stage = "check"
        layer = canonical(found.layer)
        verdict = check_labels(
            layer, gateway, findings, run.tol, found.standard_errors(layer), run.rng
        )
        return run.result(wrap(layer), verdict, findings.noise, Fit()), verdict.objection

    return as_claimed(_passing(attempt, 1, Failures("Fit", advice=ADVICE), run), run.claims)


def _passing(attempt: Callable[[int], Checked], most: int, failed: Failures, run: Run) -> Recovery:
    try:
        if result := retry(attempt, most, failed):
            return result
        raise no_model([failed], run.gateway.queries)
    except RecoveryError as error:
        error.partial = error.partial or best_rejected([failed])
        raise
