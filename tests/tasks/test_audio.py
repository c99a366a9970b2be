import json
import wave

import numpy as np
import pytest

from olivepress import OlivepressError
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.samples import Clip, read_clips
from olivepress.tasks.speech.transcriber import Segment, Transcript, as_srt, as_vtt
from sounds import samples_of, write_audio

RATE = audio.RATE


def tone(seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * RATE)) / RATE)


@pytest.mark.parametrize(
    ("name", "rate", "layout", "channels"),
    [
        ("a.wav", 8000, "mono", 1),
        ("a.WAV", 96000, "7.1", 8),
        ("a.flac", 44100, "stereo", 2),
        ("a.mp3", 48000, "stereo", 2),
        ("a.ogg", 48000, "mono", 1),
        ("a.m4a", 22050, "stereo", 2),
    ],
)
def test_every_format_gives_the_same_sound(name, rate, layout, channels, tmp_path):
    heard = samples_of(write_audio(tmp_path / name, tone(2), rate, layout))
    assert len(heard) / RATE == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(heard[RATE // 2 :][:RATE])).argmax() == 440
    assert heard[RATE // 2 :][:RATE].std() == pytest.approx(tone(1).std() / channels, rel=0.1)


@pytest.mark.parametrize("seconds", [0.001, 0.5, 29.9, 30, 30.001, 31, 95])
def test_windows_hold_every_sample_once(seconds, tmp_path):
    written = np.random.default_rng(0).integers(-9000, 9000, round(seconds * RATE), np.int16)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(written.tobytes())
    windows = list(audio.windows(tmp_path / "a.wav"))
    np.testing.assert_array_equal(np.concatenate([window.samples for window in windows]) * 2**15, written)
    assert all(window.seconds <= 30 for window in windows) and (len(windows) == 1) == (seconds <= 30)
    assert [window.start for window in windows[1:]] == pytest.approx(np.cumsum([w.seconds for w in windows])[:-1])


def test_a_cut_falls_in_a_pause_and_not_in_a_short_gap(tmp_path):
    sound = tone(40)
    sound[23 * RATE :][: RATE // 2] *= 0.01
    sound[28 * RATE :][: RATE // 20] = 0
    first, _ = audio.windows(write_audio(tmp_path / "a.wav", sound))
    assert 23.1 < first.seconds < 23.4


def test_a_recording_may_change_its_rate(tmp_path):
    parts = [write_audio(tmp_path / f"{rate}.mp3", tone(2), rate).read_bytes() for rate in (22050, 44100)]
    (tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    assert len(samples_of(tmp_path / "joined.mp3")) / RATE == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("content", [b"", b"Dear Sir,", b"RIFF\0\0\0\0WAVE"])
def test_what_is_not_audio_is_named(content, tmp_path):
    (tmp_path / "letter.wav").write_bytes(content)
    with pytest.raises(OlivepressError, match=r"letter\.wav cannot be read as audio"):
        samples_of(tmp_path / "letter.wav")


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "private.wav", tone(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(OlivepressError):
        samples_of(tmp_path / "list.wav")


def test_a_manifest_saved_on_windows_is_the_same_manifest(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.wav", "._a.wav", "notes.txt"):
        (tmp_path / "in" / name).touch()
    row = json.dumps({"Audio": "in\\a.wav", "TEXT": "Grüße", "speaker": 7}, ensure_ascii=False)
    (tmp_path / "list.jsonl").write_bytes(f"\r\n{row}\r\n\r\n".encode("utf-8-sig"))
    assert read_clips(tmp_path / "list.jsonl") == [Clip(tmp_path / "in/a.wav", "Grüße")]
    assert read_clips(tmp_path / "in") == [Clip(tmp_path / "in/a.wav")]


@pytest.mark.parametrize(
    ("row", "problem"), [({"audio": "gone.wav"}, "no audio file"), ({"text": "Hi"}, 'needs "audio"')]
)
def test_a_bad_row_is_named(row, problem, tmp_path):
    (tmp_path / "list.jsonl").write_text(f"\n{json.dumps(row)}")
    with pytest.raises(OlivepressError, match=f"line 2: .*{problem}"):
        read_clips(tmp_path / "list.jsonl")


def test_words_stay_words_in_subtitles():
    transcript = Transcript("a.wav", segments=[Segment(59.9996, 3661.5, "a <b> & c\n\n2 --> 3")])
    assert as_srt(transcript) == "1\n00:01:00,000 --> 01:01:01,500\na <b> & c 2 → 3\n\n"
    assert as_vtt(transcript) == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\na &lt;b&gt; &amp; c 2 → 3\n\n"
