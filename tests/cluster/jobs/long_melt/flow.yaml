tasks:
  before:
    shell: echo before {number} >> ran
    for_each: {number: [1, 2, 3]}
  melt:
    command: lmp -in in.long
    ranks: 2
    ranks_per_node: 1
    after: [before]
    restart: {stop_file: STOP, when: "melt.*.restart", args: "-var from {file}"}
  last:
    shell: echo last >> ran
    after: [melt]
