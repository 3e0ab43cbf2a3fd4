# Groups C++ files so that each group can be compiled as one unit, and prints a group on each line.
# Parsing the same headers again is most of what a file costs. A group stays within one folder, and keeps
# apart files that declare the same private name or entry point.
BEGIN { max_lines = 2500 }

FNR == 1 {
  files[++file_count] = FILENAME
  private = 0
}
{ lines[FILENAME]++ }
/^namespace \{/ { private = 1; next }
/^}  \/\/ namespace$/ { private = 0 }

(private || /^(static |int main\(|extern "C" int )/) && /^[A-Za-z[]/ && !/^(template |[A-Z_]+\(|using namespace )/ {
  name = $0
  gsub(/\[\[[^]]*\]\]|alignas\([^)]*\)|<[^<>]*>/, " ", name)
  sub(/ *([(={;[]| :| final).*/, "", name)
  sub(/.*[^A-Za-z0-9_]/, "", name)
  names[FILENAME] = names[FILENAME] " " name
}

function fits(unit, folder, size, count, i) {
  if (folder_of[unit] != folder || lines_in[unit] + size > max_lines) return 0
  for (i = 1; i <= count; i++) if ((unit, declared[i]) in taken) return 0
  return 1
}

END {
  for (f = 1; f <= file_count; f++) {
    folder = file = files[f]
    sub(/[^\/]*$/, "", folder)
    count = split(names[file], declared)
    for (unit = 1; unit <= unit_count && !fits(unit, folder, lines[file], count); unit++) continue
    if (unit > unit_count) folder_of[++unit_count] = folder
    members[unit] = members[unit] " " file
    lines_in[unit] += lines[file]
    for (i = 1; i <= count; i++) taken[unit, declared[i]]
  }
  for (unit = 1; unit <= unit_count; unit++) print substr(members[unit], 2)
}
