# yaml-language-server: $schema=../../rhapsody/workflow/schema.json
version: 1

tasks:
  md:
    command: lmp -in in.lj -var T {T} -var density {density}
    for_each:
      T: [0.85, 1.50]
      density: {from: 0.776, to: 0.876, step: 0.1}
    ranks: 2
    sandbox: true  # a folder for each simulation, since they all write row.csv
    inputs: [in.lj]
    outputs: [row.csv]
    timeout: 5 min

  collect:
    shell: |
      echo T,density,energy,pressure
      cat {md.workdir}/row.csv
    after: [md]
    stdout: results.csv
    outputs: [results.csv]
