"""This script idles beside the program, with every signal blocked, and says on request which ones it has been sent.

A signal that it was sent went to the whole process group, as Ctrl-C does, so the program has had it already.
"""

import os
import signal


def main() -> None:
    while os.read(0, 1):
        numbers = []
        while pending := signal.sigpending():
            numbers.append(signal.sigwait(pending))
        os.write(1, " ".join(str(int(number)) for number in numbers).encode() + b"\n")


if __name__ == "__main__":
    main()
