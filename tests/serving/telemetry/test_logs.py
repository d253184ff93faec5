import subprocess
import sys

PROGRAM = """
import logging
from lowbit.serving.telemetry.logs import configure_logging

configure_logging("text")
fields = {"url": "http://here", "model": "e"}
logging.getLogger("lowbit").info("Listening on %s", "http://here", extra={"fields": fields})
"""


def test_a_text_line_adds_only_the_fields_that_its_message_lacks():
    line = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert line.endswith(" INFO    Listening on http://here model='e'\n")
