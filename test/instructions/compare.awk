# Reads the limits and then callgrind's dumps, and gives one TAP result for each limit of `link`.
NR == FNR {
  if ($1 == link) limit[names[++operations] = $2] = $3
  next
}

/^desc: Trigger: / { operation = $NF }

# Timers run in some batches, depending on the machine's load. The cheapest batch has none.
/^totals: / && (!(operation in least) || $2 < least[operation]) { least[operation] = $2 }

END {
  for (i = 1; i <= operations; i++) {
    name = names[i]
    each = int(least[name] / batch)
    held = each > 0 && each <= limit[name]
    printf "%s - %s: %s takes %d instructions, limit %d\n", held ? "ok" : "not ok", link, name, each, limit[name]
    if (!held) failed = 1
  }
  exit failed
}
