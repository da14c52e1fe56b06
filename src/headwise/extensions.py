"""The paper's two extensions: a Transformer, and labels. Both are views above the gateway."""

from dataclasses import replace

from headwise.arrays import Array
from headwise.checking.labels import check_labels
from headwise.checking.network import check_network
from headwise.errors import RecoveryError, Setback
from headwise.failures import Failures, best_rejected, no_model
from headwise.learners.fit import Fit
from headwise.learners.isolation.scores import SMALL
from headwise.learners.labels import ADVICE, learn_from_labels
from headwise.learners.units import find_network
from headwise.learners.units.walk import NOISY, Noise
from headwise.models.attention import unwrap, wrap
from headwise.models.canonical import canonical
from headwise.models.transformer import wrap_network
from headwise.oracle.labels import probe_labels
from headwise.oracle.odd import odd_part, require_homogeneous
from headwise.oracle.probe import probe
from headwise.precision import FLOAT_DIGITS
from headwise.result import Recovery
from headwise.run import Run
from headwise.search import RUNS, as_claimed, search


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
    failed = Failures("Units", advice="docs/transformer.md lists the conditions.")
    try:
        for _ in range(RUNS):
            try:
                gateway.stage = "units"
                network = find_network(gateway, odd, noise, run.rng)
                gateway.stage = "check"
                verdict = check_network(
                    network, odd, gateway, findings, run.tol, heads.uncertainty, seen, run.rng
                )
            except Setback as setback:
                failed.setbacks.append(str(setback))
                continue
            result = run.result(wrap_network(network), verdict, findings.noise, heads.method)
            if not verdict.objection:
                return result
            failed.rejected.append((result, verdict.objection))
        raise no_model([failed], gateway.queries)
    except RecoveryError as error:
        error.partial = error.partial or best_rejected([failed])
        raise


def search_labels(run: Run) -> Recovery:
    gateway, failed = run.gateway, Failures("Fit", advice=ADVICE)
    findings = probe_labels(gateway, run.rng)
    try:
        gateway.stage = "learn"
        attempt = learn_from_labels(gateway, findings, run.rng)
        gateway.stage = "check"
        layer = canonical(attempt.layer)
        verdict = check_labels(layer, gateway, findings, run.tol, attempt.figures(layer), run.rng)
    except Setback as setback:
        raise no_model([replace(failed, setbacks=[str(setback)])], gateway.queries) from None
    result = run.result(wrap(layer), verdict, findings.noise, Fit())
    if verdict.objection:
        raise no_model([replace(failed, rejected=[(result, verdict.objection)])], gateway.queries)
    return as_claimed(result, run.claims)
