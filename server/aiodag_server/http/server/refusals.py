"""Builds the reply to a connection that is refused before any request reaches the app."""

import email.utils
from http import HTTPStatus

from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import problem_reply


def refusal(problem: Problem) -> bytes:
    reply = problem_reply(problem)
    headers = dict(reply.raw_headers) | {b"date": email.utils.formatdate(usegmt=True).encode(), b"connection": b"close"}
    status = f"HTTP/1.1 {problem.status} {HTTPStatus(problem.status).phrase}\r\n".encode()
    return b"".join([status, *(b"%b: %b\r\n" % header for header in headers.items()), b"\r\n", reply.body])
