"""Other ways to type flags: with underscores, with True after a switch, or after a glob that the shell expanded."""

import click

# Flags of run_mlm.py that have no equivalent here, and what to do instead.
ADVICE = {
    "--per_device_train_batch_size": "Give --batch-size: a whole step's packed rows, or in finetune its examples.",
    "--gradient_accumulation_steps": "Give the whole step as --batch-size; it is split to fit the memory.",
    "--line_by_line": "Give --split-by line. Lines share rows but attend only to themselves.",
    "--pad_to_max_length": "Give --packing none.",
    "--validation_split_percentage": "Give --valid-fraction, such as 0.05.",
    "--resume_from_checkpoint": "Give --resume.",
    "--fp16": "Give --dtype float16.",
    "--bf16": "Give --dtype bfloat16.",
    "--dataset_name": "Give --data hf:NAME.",
    **dict.fromkeys(("--do_train", "--do_eval"), "Leave it out: train trains and evaluates, and eval only evaluates."),
}


def respelled(command: click.Command, words: list[str]) -> list[str]:
    """Rewrite the arguments ``words`` into the forms that click accepts."""
    if isinstance(command, click.Group):
        inner = command.commands.get(words[0]) if words else None
        return [words[0], *respelled(inner, words[1:])] if inner else words
    options = {flag: p for p in command.params if isinstance(p, click.Option) for flag in (*p.opts, *p.secondary_opts)}
    takes_arguments = any(isinstance(param, click.Argument) for param in command.params)
    result: list[str] = []
    waiting = list(reversed(words))
    while waiting:
        word = waiting.pop()
        if word == "--":
            return [*result, word, *reversed(waiting)]
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in options:
            if flag.replace("_", "-") in options:
                flag = flag.replace("_", "-")
            elif advice := ADVICE.get("--" + flag[2:].replace("-", "_")):
                raise click.UsageError(f"There is no {flag} here. {advice}")
        option = options.get(flag)
        if option is None:
            result.append(word)
        elif option.is_flag:
            if not equals and not takes_arguments and waiting and waiting[-1].lower() in ("true", "false"):
                equals, value = "=", waiting.pop()
            if value.lower() in ("true", "false") and flag in option.opts:
                result += [flag] if value.lower() == "true" else option.secondary_opts
            else:
                result.append(flag + equals + value)
        else:
            result += [flag, value] if equals else [flag, *([waiting.pop()] if waiting else [])]
            while option.multiple and not takes_arguments and waiting and not waiting[-1].startswith("-"):
                result += [flag, waiting.pop()]
    return result
