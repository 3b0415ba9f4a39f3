"""Where ideas come from, which wait, and what each has gained."""
