"""Runs examples/local.yaml, then shows how the base and the tuned model do on alerts that training has not seen."""

import json
import subprocess
import sys
from pathlib import Path

JOB = Path(__file__).with_name("local.yaml")
SHOWN = 4


def main() -> None:
    run = subprocess.run([sys.executable, "-m", "tunelet_cli", "run", JOB], stdout=subprocess.PIPE, text=True)
    if run.returncode:
        sys.exit(run.returncode)
    final = Path(run.stdout.strip())
    print(f"\nThe adapter is in {final}")

    rows = [json.loads(line) for line in (final / "predictions.jsonl").read_bytes().splitlines()]
    for row in rows[:SHOWN]:
        print(f"\n{row['prompt'][-1]['content']}")
        for model in ("base", "tuned"):
            answer = " ".join(row[model]["answer"].split())
            print(f"  {model + ':':6} {answer}")
    score = json.loads((final / "scores.json").read_bytes())["exact"]
    print(f"\nExactly right, of {len(rows)} unseen alerts: base {score['base']:.0%}, tuned {score['tuned']:.0%}")
    print(f"The gain is between {score['low']:.0%} and {score['high']:.0%}, with 95% confidence.")


if __name__ == "__main__":
    main()
