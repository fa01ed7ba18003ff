"""Measures the level, the power and the speed of the tests of independence, as Markdown tables."""

import click

from benchmarks.independence import conditional, level, power, speed

main = click.Group(
    commands=[
        level.level,
        level.tails,
        level.scores,
        power.power,
        power.large,
        conditional.conditional,
        conditional.graph,
        speed.speed,
    ],
    help=__doc__,
)

if __name__ == "__main__":
    main()
