"""The programs' side of `consumers.ask`, which starts them in this folder."""

import json
import sys


def answer_jobs(generate):
    """Read the jobs from standard input, and print each one's tokens or error as JSON."""

    def attempt(job):
        try:
            return generate(**job)
        except Exception as error:
            return repr(error)

    print(json.dumps([attempt(job) for job in json.load(sys.stdin)]))
