# Reads a job's output, made with FI_PINION_STATS=yes, and fails unless Pinion's counters show that `link`
# carried every kind of traffic in `kinds`, that the other link carried none, and that nothing leaked.
function refuse(reason) {
  print "traffic: " reason
  failed = 1
}

/pinion \[/ { refuse("Pinion warned: " $0) }

/pinion-stats / {
  split("", field)
  for (i = 1; i <= NF; i++) if (split($i, pair, "=") == 2) field[pair[1]] = pair[2]
  if (field["record"] == "link") for (name in field) total[field["link"], name] += field[name]
  if (field["leaked_requests"] > 0) refuse("process " field["pid"] " leaked requests")
}

END {
  other = link == "local" ? "verbs" : "local"
  for (i = split(kinds, wanted); i > 0; i--) {
    kind = wanted[i]
    if (!total[link, kind]) refuse("the " link " link carried no " kind)
    if (total[other, kind]) refuse("the " other " link carried " total[other, kind] " " kind)
  }
  exit failed
}
