"""Comparing contenders in one run, taking turns so that a change in the machine's load hits them all."""

import os
import statistics

os.environ["RES_OPTIONS"] = "attempts:0"  # or torch's store asks a name server about each loopback address


def interleave(contenders, rounds, warm_up=1):
    """Return each contender's measurements. A first round warms up, and the order rotates."""
    names = list(contenders)
    results = {name: [] for name in names}
    for index in range(rounds + warm_up):
        turned = names[index % len(names) :] + names[: index % len(names)]
        for name in turned[:: -1 if index // len(names) % 2 else 1]:  # so that none always follows the same other
            results[name].append(contenders[name]())
    return {name: values[warm_up:] for name, values in results.items()}


def ratio(numerators, denominators):
    """Return the median of the rounds' ratios, with their range, or their quartiles where there are 20 or more."""
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    low, *_, high = statistics.quantiles(ratios) if len(ratios) >= 20 else (min(ratios), max(ratios))
    return f"{statistics.median(ratios):.2f} ({low:.2f}-{high:.2f})"
