# Turns the report of runfabtests.sh -vv into a line for each test, the output of those that failed, and a
# count. An ubertest configuration passes only if every one of its cases did.
function say(text) { print text; fflush() }

/^== / { say($0); showing = 0; set_failed = 0; next }
/^- name:/ { sub(/^- name: */, ""); sub(/ -p "pinion"/, ""); name = $0; showing = 0; next }
/^  result:/ {
  sub(/^  result: */, "")
  if ($0 == "Excluded") { excluded++; next }
  split($2, cases, /[^0-9]+/)
  if ($1 == "Pass" && (NF == 1 || (cases[2] == cases[3] && cases[2] > 0))) {
    passed++
    say("pass: " name (NF > 1 ? " " $2 : ""))
  } else {
    failed++
    set_failed = showing = 1
    say("FAIL: " name " (" $0 ")")
  }
  next
}
/^runner: / { if (!set_failed) { failed++; say("FAIL: " $0) }; next }
/^#/ { showing = 0 }
showing { say($0) }

END {
  printf "fabtests passed %d, failed %d, excluded %d\n", passed, failed, excluded
  exit failed > 0 || passed == 0
}
