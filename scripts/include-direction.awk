# Fails when a file includes a header of a layer above its own, or reaches around a seam.
BEGIN {
  split("include base base/os base/containers observe config network memory core device link engine/wire engine/request engine/peer " \
        "engine/completion engine/flow engine/connection engine/transfer engine/send engine/receive engine/rma engine prov", layers)
  for (rank in layers) rank_of[layers[rank]] = rank + 0
}

function refuse(reason) {
  printf "%s:%d: %s %s\n", FILENAME, FNR, header, reason
  failed = 1
}

# The top folder, or the one below it where that is a layer too. Empty for a file without a folder.
function layer_of(path, parts) {
  sub(/^src\//, "", path)
  if (split(path, parts, "/") < 2) return ""
  return (parts[1] "/" parts[2]) in rank_of ? parts[1] "/" parts[2] : parts[1]
}

# The verbs link has layers of its own. 0 for a file outside it.
function verbs_rank(path) {
  if (path !~ /link\/verbs\//) return 0
  return path ~ /\/queue\// ? 1 : path ~ /\/connect\// ? 2 : path ~ /\/session\// ? 3 : 4
}

FNR == 1 { layer = layer_of(FILENAME) }

/^#include / {
  header = substr($2, 2, length($2) - 2)
  included = layer_of(header)
  if (included == "") next

  if (header ~ /\.\.\//) {
    refuse("must be named from the top of src/")
  } else if (layer == "tools") {
    if (included in rank_of && rank_of[included] > rank_of["network"]) refuse("is private to the provider")
  } else if (included == "tools" || included == "test") {
    refuse("is not part of the provider")
  } else if (included in rank_of && rank_of[included] > rank_of[layer]) {
    refuse("is in a layer above " layer)
  } else if (verbs_rank(FILENAME) && verbs_rank(header) > verbs_rank(FILENAME)) {
    refuse("is in a higher folder of the verbs link")
  } else if (layer ~ /^(base.*|observe|config|memory|core|engine.*)$/ && header ~ /^(infiniband\/|rdma\/rdma_|device\/|link\/verbs\/)/) {
    refuse("is about verbs, which " layer " does not know")
  }
}

END { exit failed }
