from support.cli import FRANCE, VECTOR_FP8, llama
from support.models import SMOL
from support.terminal import CTRL_C, CTRL_D, ENTER, TAB, Terminal


def test_typed_answers_lead_to_paris_on_a_vector_kernel(smol_folder):
    with Terminal("setup", "demo") as terminal:
        terminal.see(r"Step 1 of 6\n.*\d cores?, no GPU")
        terminal.answer("purpose")
        terminal.answer("model", SMOL)
        terminal.answer("quantization", "fp8")
        terminal.answer("max_seq_len", "4096")
        terminal.answer("max_batch_size", "1")
        terminal.answer("environment")
        terminal.see(rf"model +{SMOL}\n.* quantization +fp8\n.* max_seq_len +4096\n[\s\S]*Seed +torch_seed +none")
        terminal.choose("save")
        terminal.see(r"The model generates[\s\S]*What now\?")
        terminal.choose("Finish")
        assert terminal.finish() == 0

    with Terminal("run", "demo", "--temperature", 0) as terminal:
        terminal.say(FRANCE + ENTER)
        terminal.see(r"is Paris[\s\S]*\d+ tokens in")
        assert VECTOR_FP8.search(terminal.text)
        terminal.say("/clear" + ENTER)
        terminal.see("Cleared")
        terminal.say("What is the capital of Italy?" + ENTER)
        terminal.see(r"is Rome[\s\S]*\d+ tokens in")
        terminal.say(CTRL_D)
        assert terminal.finish() == 0


def test_ctrl_c_and_ctrl_d_keep_the_answers_for_the_next_run(tiny_llama, home):
    with Terminal("setup", "demo", "--no-download") as terminal:
        terminal.answer("purpose")
        terminal.answer("model", str(tiny_llama))
        terminal.answer("quantization", "fp9")
        terminal.see("Did you mean 'fp8'")
        terminal.at("quantization", "fp8_bl" + TAB)
        terminal.see(r"\] fp8_block")
        terminal.press(ENTER)
        terminal.at("max_seq_len", CTRL_C)
        assert terminal.finish() == 130
        assert "Your answers are kept" in terminal.text

    with Terminal("setup", "--no-download") as terminal:
        terminal.see("Resume the unfinished set-up of demo")
        terminal.press(ENTER)
        terminal.answer("max_seq_len", "99")
        terminal.at("max_batch_size", CTRL_D)
        assert terminal.finish() == 2

    with Terminal("setup", "--resume", "--no-download") as terminal:
        terminal.answer("max_batch_size")
        terminal.answer("environment")
        terminal.choose("torch_seed")
        terminal.answer("torch_seed", "0")
        terminal.choose("advanced")
        terminal.see(r"\? Advanced")
        terminal.choose("api_key")
        terminal.answer("api_key", "sk-hush")
        terminal.see("Keep the key in an environment variable")
        terminal.answer("api_key", "${env.KEY}")
        terminal.choose("save")
        assert terminal.finish() == 0

    saved = llama("show", "demo", "--json").json()
    assert saved["provider"]["quantization"]["granularity"] == "block" and saved["provider"]["max_seq_len"] == 99
    assert (saved["provider"]["torch_seed"], saved["server"]["api_key"]) == (0, "${env.KEY}")
    assert not any(b"hush" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_a_failed_download_resumes_at_the_review(fake_hub):
    fake_hub.failing = {"model.safetensors"}
    flags = ("--model", "acme/tiny", "--quantization", "int8", "--torch-seed", 1, "--max-seq-len", 64)
    with Terminal("setup", "demo", "--yes", *flags, env=fake_hub.env) as terminal:
        terminal.answer("max_batch_size")
        assert terminal.finish() == 1
        assert "Your answers are kept" in terminal.text and "Can't reach the Hub" in terminal.text

    fake_hub.failing = set()
    with Terminal("setup", "demo", env=fake_hub.env) as terminal:
        terminal.see("Resume the unfinished set-up of demo")
        terminal.press(ENTER)
        terminal.choose("save")
        terminal.see(r"What now\?")
        terminal.press(CTRL_D)
        assert terminal.finish() == 0
        terminal.see(r"Downloading model\.safetensors +━+ ([\d.]+)/\1 KiB[\s\S]*Running in int8.*\nThe model generates")
