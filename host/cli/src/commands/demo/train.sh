# shellcheck shell=sh
# Plays a training job: a log line for each step, and then now and again a checkpoint, written slowly.
mkdir out && cd out || exit
step=1
while [ "$step" -le 60 ]; do
  printf 'step %2d  loss 0.%03d\n' "$step" $((2900 / (step + 2))) >>train.log
  if [ "$step" -gt 20 ]; then
    folder=checkpoint_$(((step + 9) / 10 * 10))
    mkdir -p "$folder"
    head -c 200000 /dev/urandom >>"$folder/weights.bin"
    if [ $((step % 10)) -eq 0 ]; then touch "$folder/.done"; fi
  fi
  step=$((step + 1))
  sleep 0.1
done
echo finished >>train.log
