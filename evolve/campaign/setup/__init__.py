"""All that precedes the loop: the request, its settings and limits, the seeds and the launch."""
