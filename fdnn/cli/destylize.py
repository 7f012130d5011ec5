"""The outputs of `fdnn destylize` for one image or video."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ..errors import FDNNError, NoFaceError
from ..io.images import Page, read_pages
from ..pipeline import FDNN
from .file_processor import print_notice, write_main_output, write_page
from .jobs import Job
from .output_directory import StageFunction

# Subdirectories of the output directory. Each kind of image has its own, so no name collides with an input's stem.
RESTORED_FACES_DIRECTORY = "faces"
ORIGINAL_FACES_DIRECTORY = "faces-before"
COMPARISONS_DIRECTORY = "comparisons"


@dataclass(frozen=True)
class FileDestylizer:
    """`options` are the keyword arguments that `FDNN.destylize` and `destylize_video` share."""

    model: FDNN
    options: Mapping[str, Any]
    aligned: bool = False
    eyes: Any = None
    comparison: bool = False

    def process_image(self, job: Job, stage_file: StageFunction) -> None:
        write_main_output(job, self._restore_pages(job, stage_file), stage_file)

    def process_video(self, job: Job, stage_file: StageFunction, **video_options: Any) -> None:
        from ..video import destylize_video

        if self.aligned or self.eyes is not None:
            raise FDNNError("--aligned and --eyes apply only to still images. Omit them for a video or an animation.")
        target = stage_file(job.output_name)
        frame_counts = destylize_video(self.model, job.input_path, target, **self.options, **video_options)
        for index, frame_count in frame_counts.items():
            _report_unchanged_face(job, index, f" in {frame_count} frame{'' if frame_count == 1 else 's'}")
        if self.comparison:
            print_notice(job.input_path, "--comparison applies only to still images, so none is written.")

    def _restore_pages(self, job: Job, stage_file: StageFunction) -> Iterator[Page]:
        """A page without a face is unchanged, like a frame of a video. A file without a face is an error."""
        faceless_page_numbers, page_number = [], 0
        for page_number, page in enumerate(read_pages(job.input_path), 1):
            try:
                page = self._restore_page(job, page, page_number, stage_file)
            except NoFaceError:
                faceless_page_numbers.append(page_number)
            yield page
        if len(faceless_page_numbers) == page_number:
            raise NoFaceError(
                "No face found. Add --eyes X0 Y0 X1 Y1 with the positions of both eyes, or --aligned for a face crop."
            )
        for page_number in faceless_page_numbers:
            print_notice(job.input_path, f"No face found on page {page_number}, which was left unchanged.")

    def _restore_page(self, job: Job, page: Page, page_number: int, stage_file: StageFunction) -> Page:
        """Stages the crops and the comparison. It may modify `page.image`."""
        original = page.image.copy() if self.comparison else None
        result = self.model.destylize(page, aligned=self.aligned, eyes=self.eyes, **self.options)
        # A face's number does not depend on which other faces are selected.
        face_indices = sorted(set(self.options.get("face_indices") or range(len(result.faces))))
        faces = dict(zip(face_indices, result.faces, strict=False))
        is_forced = self.options.get("force") or self.eyes is not None
        unchanged_indices = [index for index, face in faces.items() if face.is_photo and not is_forced]

        stem = f"{job.group}_page{page_number}" if job.has_pages else job.group
        output_metadata = page.metadata.mark_synthetic(len(unchanged_indices) < len(faces))
        for index, face in faces.items():
            name, face_metadata = (
                f"{stem}_{index + 1}.png",
                page.metadata.mark_synthetic(index not in unchanged_indices),
            )
            write_page(Page(face.restored, face_metadata), stage_file(f"{RESTORED_FACES_DIRECTORY}/{name}"))
            write_page(Page(face.crop, page.metadata), stage_file(f"{ORIGINAL_FACES_DIRECTORY}/{name}"))
        if original is not None:
            name = f"{stem}.png" if job.has_pages else job.output_name
            comparison = Page(make_comparison(original, result.image), output_metadata)
            write_page(comparison, stage_file(f"{COMPARISONS_DIRECTORY}/{name}"))
        for index in unchanged_indices:
            _report_unchanged_face(job, index, f" on page {page_number}" if job.has_pages else "")
        return Page(result.image, output_metadata)


def make_comparison(before: Image.Image, after: Image.Image) -> Image.Image:
    """Returns two images of the same size and mode side by side."""
    comparison = Image.new(after.mode, (2 * after.width, after.height))
    comparison.paste(before, (0, 0))
    comparison.paste(after, (after.width, 0))
    return comparison


def _report_unchanged_face(job: Job, index: int, extent: str) -> None:
    print_notice(
        job.input_path,
        f"face {index + 1} (index {index}) is classified as a photograph and was left unchanged{extent}. "
        "Add --force to restore it.",
    )
