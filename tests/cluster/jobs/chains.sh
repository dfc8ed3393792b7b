# Submits a chain for each story of chained.py, and has Slurm read the script of each built-in site.
set -e
sbatch_of() { "$python" -m rhapsody sbatch "$jobs/chained.py" --time 5 "$@"; }

echo 'version = 1' >shared-nodes.toml
for story in finishes capped stuck fails cancelled; do
    [ $story = capped ] && most=2 || most=5
    SBATCH_JOB_NAME=overruled sbatch_of --site shared-nodes.toml --submit --max-jobs $most --fresh \
        --option="--job-name=$story" --option="--comment=$COMMENT" --option="--output=$story-%j.out" -- $story
done

sbatch_of --partition nowhere --submit 2>refused || echo "exit $?" >>refused
scontrol update NodeName=n01,n02 AvailableFeatures=nvme,gpu ActiveFeatures=nvme,gpu
for partition in batch standard-g boost_usr_prod; do scontrol create PartitionName=$partition Nodes=ALL; done
for profile in "$root"/slurm/sites/*.toml; do
    site=$(basename "$profile" .toml)
    sbatch_of --site "$site" --nodes 2 --account p1 --max-jobs 2 | sbatch --test-only && echo "$site" >>accepted
done
