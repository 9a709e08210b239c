# A Homebrew formula that builds the latest commit of the checkout in $HOMEBREW_QUERN_SOURCE.
# docs/guide/install.md has the commands. A tap that publishes it gives `head` a public address.
class Quern < Formula
  desc "Local language-model engine, with a command line and a server"
  license "MIT"
  head "file://#{ENV.fetch("HOMEBREW_QUERN_SOURCE", nil)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "ninja" => :build
  depends_on "pkgconf" => :build
  depends_on "shaderc" => :build
  depends_on "spirv-cross" => :build
  depends_on "ffmpeg"
  depends_on "giflib"
  depends_on "jpeg-turbo"
  depends_on "json-c"
  depends_on "libexif"
  depends_on "libheif"
  depends_on "libmicrohttpd"
  depends_on "libpng"
  depends_on "libsndfile"
  depends_on "libsoxr"
  depends_on :macos
  depends_on "mpg123"
  depends_on "openblas"
  depends_on "openssl@3"
  depends_on "pcre2"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"

  def install
    system "cmake", "-S", ".", "-B", "build", "-G", "Ninja", "-DQUERN_TESTS=OFF",
           "-DQUERN_CUDA=OFF", "-DQUERN_VULKAN=OFF", *std_cmake_args
    system "cmake", "--build", "build", "--target", "installable"
    system "cmake", "--install", "build"
  end

  test do
    assert_match(/^passed$/, shell_output("#{bin}/quern check --device cpu"))
  end
end
