"""Videos for tests, written by another FFmpeg than the one that reads them."""

from fractions import Fraction

import av

QUICK = {
    "libx264": {"preset": "ultrafast", "crf": "18", "bf": "2", "g": "15"},
    "libx265": {"preset": "ultrafast", "crf": "18", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "b": "4M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "4M"},
    "mjpeg": {"b": "20M"},
    "mpeg4": {"b": "8M", "bf": "2"},
}


def write_video(path, images, codec="libx264", rotation=0, times_ms=None, movflags="", **options):
    """At 30 frames a second, unless `times_ms` gives each frame's time. `options` are the encoder's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = images[0].shape[:2]
    settings = {"video_size": f"{width}x{height}", "pixel_format": "yuvj420p" if codec == "mjpeg" else "yuv420p"}
    with av.open(str(path), "w", options={"movflags": movflags} if movflags else {}) as container:
        stream = container.add_stream(codec, rate=30, options=QUICK[codec] | settings | options)
        encoder = stream.codec_context
        encoder.width, encoder.height = width, height
        encoder.pix_fmt = options.get("pixel_format", settings["pixel_format"])
        encoder.time_base = Fraction(1, 1000 if times_ms else 30)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image.copy(), format="rgb24")
            frame.pts = times_ms[number] if times_ms else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
