# yaml-language-server: $schema=../../rhapsody/workflow/schema.json
version: 1

serve:
  idle: 5 min
  core_hours: 1
  templates:
    coexist:
      description: Simulates a crystal beside its liquid. result.json has the solid share before and after.
      command: lmp -in in.coexist -var T {T} -var seed {seed}
      parameters:
        T: {type: number, minimum: 0.4, maximum: 1.0, description: Temperature in Lennard-Jones units}
        seed: {type: integer, minimum: 1, maximum: 1000000, default: 1}
      sandbox: true
      inputs: [in.coexist]
      outputs: [result.json]
      timeout: 2 min
